"""Why a result is not the exact one, in plain NumPy.

`terms` lays a layer out as what it multiplies. From those, `faults` gives the sums of a faulty device, `roundings` its
results, and `diagnose` a `report` of those that fit. `overflow` finds the sum that a stage refused.
"""
