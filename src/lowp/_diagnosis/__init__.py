"""Why a result is not the exact one, in plain NumPy.

A `suspect` is a device with one fault. `faults` and `stage_faults` list the suspects, and `roundings` gives their
results. `search` finds those that fit, and `diagnose` makes a `report` of them.
"""
