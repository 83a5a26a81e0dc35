"""`moe prepare`, which tokenises a corpus once into a folder of shards."""
