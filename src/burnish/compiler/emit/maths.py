"""The table of pointwise operations: the Triton for each. Bare function names are in `intrinsics.py`."""

import torch

from burnish.compiler.ir.reductions import COMBINERS

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truncated_div": "//", "truncated_mod": "%",
    "and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
# Triton's own exp, sin and cos lose bits on large arguments, so those come from libdevice.
_LIBDEVICE = """exp expm1 log10 log1p sin cos tan asin acos atan sinh cosh asinh acosh atanh erfc erfinv lgamma
trunc""".split()
_INTRINSICS = """sigmoid tanh tanh_bfloat16 gelu_bfloat16 mish softplus to_tf32 float16_scale exact_inverse rank_of
ranked with_max_nan with_min_nan""".split()
_INTRINSICS_OF_TWO = "maximum minimum logaddexp exp_of_difference never_flushed".split()

FORMS = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _OPERATORS.items()},
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp2", "log", "log2", "rsqrt", "erf", "floor", "ceil")},
    **{name: f"libdevice.{name}({{}})" for name in _LIBDEVICE},
    **{name: f"libdevice.{name}({{}}, {{}})" for name in ("pow", "atan2", "fmod", "hypot", "copysign")},
    **{name: f"{name}({{}})" for name in _INTRINSICS},
    **{name: f"{name}({{}}, {{}})" for name in _INTRINSICS_OF_TWO},
    "field_as_float": "field_as_float({}, {}, {})",
    "neg": "-{}",
    "not": "~{}",
    "sqrt": "tl.sqrt_rn({})",
    "round": "libdevice.rint({})",
    "divide_exactly": "tl.div_rn({}, {})",
    "where": "tl.where({}, {}, {})",
    "to_bfloat16": "to_bfloat16({})",
    "to_float16": "{}.to(tl.float16).to(tl.float32)",
}

TAKES_LITERALS = frozenset([*_OPERATORS, "where", "maximum", "minimum", "field_as_float"])
"""Operations in which a Python number takes the dtype of the tile beside it."""

COLLAPSES = {"sum": "tl.sum", "prod": "prod_along", "max": "max_along", "min": "min_along", "logsum": "logsum_along"}
INTEGER_COLLAPSES = COLLAPSES | {"max": "tl.max", "min": "tl.min"}
SCANS = {
    "sum": "tl.cumsum({}, {})",
    "prod": "tl.cumprod({}, {})",
    "sort": "tl.sort({}, {})",
    **{kind: f"tl.associative_scan({{}}, {{}}, {COMBINERS[kind]})" for kind in ("max", "min", "logsum")},
}
ATOMICS = {"sum": "tl.atomic_add", "max": "tl.atomic_max", "min": "tl.atomic_min"}


def triton_type(dtype: torch.dtype) -> str:
    return {torch.bool: "tl.int1", torch.float8_e4m3fn: "tl.float8e4nv"}.get(dtype, str(dtype).replace("torch.", "tl."))
