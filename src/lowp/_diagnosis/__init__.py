"""Why a result is not the exact one, in plain NumPy.

`terms` lays a layer out as what it multiplies. `faults` and `stage_faults` list each `suspect`, a device with one
fault, and `roundings` gives its results. `search` finds those that fit, and `diagnose` makes a `report` of them.
`overflow` finds the sum that a stage refused.
"""
