"""C++ kernels for CPUs, compiled at first use. Each module here wraps its namesake in src/."""
