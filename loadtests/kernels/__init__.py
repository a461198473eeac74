"""The kernels against torch, on the same memory and the same number of threads."""
