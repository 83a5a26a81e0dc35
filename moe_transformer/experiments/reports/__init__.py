"""`moe report`: one HTML page on a run and its experts. See docs/experiments.md."""
