"""ONNX's operators in terms of lowp's graph. `values` holds what passes between them. The rest go by family."""

from lowp.onnx._translate import (
    attention,
    bert,
    bitsandbytes,
    block_tables,
    blocks,
    codes,
    elementwise,
    grouped_attention,
    movement,
    pools,
    products,
    reductions,
    resize,
    rotary,
    shapes,
)
from lowp.onnx._translate.table import TRANSLATORS, translate

__all__ = ["FAMILIES", "TRANSLATORS", "translate"]

# They fill the table.
FAMILIES = (
    attention,
    block_tables,
    grouped_attention,
    rotary,
    bert,
    bitsandbytes,
    blocks,
    codes,
    elementwise,
    movement,
    pools,
    products,
    reductions,
    resize,
    shapes,
)
