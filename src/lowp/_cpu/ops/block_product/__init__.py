"""Float rows times block-scaled weights: one dispatch rounds the rows, and the next multiplies."""
