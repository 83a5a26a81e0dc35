"""Files, local or remote: paths, listings, atomic writes, locks and checksums."""
