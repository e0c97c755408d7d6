"""Float rows times block weights, in two dispatches: `rounding` makes the rows 8-bit, and `driver` multiplies them.

A *run* is 32 weights along the depth. A *segment* is the part of a run that shares a scale, and a *group* is the runs
that share a header. `panels` lays the weights out, `reading` reads them back, and `tile` and `dots` do the arithmetic.
"""
