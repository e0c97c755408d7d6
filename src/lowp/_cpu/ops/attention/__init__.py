"""Attention, a few queries at a time, so that their scores never leave the cache. `_graph/operators/` defines it."""
