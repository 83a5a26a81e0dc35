"""Tokens on disk: the files of a shard, a folder's manifest, and the stream that they make."""
