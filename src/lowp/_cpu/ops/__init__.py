"""The operators. Each has its record, its generator, and a pure function that lowers it. None loads code."""
