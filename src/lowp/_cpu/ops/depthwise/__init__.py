"""Depthwise convolution: one input channel for each group."""
