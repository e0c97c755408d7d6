"""Winograd's F(4x4, 3x3), exactly: 36 multiplies in place of 144, for a *patch* of 4 x 4 outputs.

    576 * y = A' (sum over channels of (G w G') * (B' x B)) A

`G` is scaled to integers. Transformed inputs grow at most 100 times and weights 144, so both fit int16, and the rest
wraps at 32 bits. Multiplying by the inverse of 9 leaves 64 * y modulo 2**32, which gives y whenever it fits 26 bits.
The weights prove that it does, or else the channels are cut into slices for which they can.
"""
