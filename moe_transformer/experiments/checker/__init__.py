"""`moe check`. Start at promises.py, and see docs/checking.md."""
