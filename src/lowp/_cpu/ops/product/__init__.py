"""Integer matrix products. Convolution and `Dense` are the same product with other readers of A."""
