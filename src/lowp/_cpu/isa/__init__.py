"""Instruction sets: vector instructions only. Tiles and packed layouts are in `kernels/`."""
