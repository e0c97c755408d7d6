"""Operators that each run as a step of their own. A module here has one's data, builder, definition and lowering."""
