"""Reads users' files: one reader for each suffix."""
