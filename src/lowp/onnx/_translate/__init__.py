"""ONNX's operators in terms of lowp's graph. `values` holds what passes between them. The rest go by family."""

from lowp.onnx._translate import bert, blocks, codes, elementwise, movement, pools, products, reductions, resize, shapes
from lowp.onnx._translate.table import TRANSLATORS, translate

__all__ = ["FAMILIES", "TRANSLATORS", "translate"]

# They fill the table.
FAMILIES = (bert, blocks, codes, elementwise, movement, pools, products, reductions, resize, shapes)
