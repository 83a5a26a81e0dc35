"""`moe bench`: checks and times this machine's kernels, a training step and decoding."""
