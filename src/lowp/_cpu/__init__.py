"""The CPU back end: plans, generated kernels, and the threads that run them."""
