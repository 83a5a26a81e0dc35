"""Tokens on disk: the files of a shard, and the manifest of a folder of them."""
