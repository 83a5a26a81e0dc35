"""`moe report`: one HTML page on a run and its experts. See docs/analysis.md."""
