"""Row kernels: elementwise maps and reductions of a graph, fused into one loop over a batch of matrices.

An `Expression` says what to compute, `driver` generates its code, and `lower` makes its dispatch.
"""
