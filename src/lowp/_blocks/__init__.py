"""Ways to come by block-scaled weights: from codes, from a GGUF tensor, or from floats."""
