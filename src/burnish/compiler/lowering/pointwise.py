"""Rules for operators that work on each element by itself."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from burnish.compiler.ir.expr import COMPARISONS, FLOAT, Const, Expr, Tensor, as_index, cast, const, op, position
from burnish.compiler.lowering.context import Lowering, Unsupported, broadcast, rule
from burnish.problem.tensors import Meta


def elementwise(names: str, function: Callable[..., Expr], operands: int = 1) -> None:
    """The first `operands` arguments arrive as elements in the result's dtype, and the rest as they are."""

    @rule(*names.split())
    def lower(lowering: Lowering, out: Meta, *args: Any) -> Tensor:
        def value(at: Any) -> Expr:
            elements = (None if arg is None else broadcast(arg, at, out.dtype) for arg in args[:operands])
            return function(*elements, *args[operands:])

        return lowering.define(out, value)


def _shift_for(x: Expr, y: Expr) -> int:
    """The shift that divides x by y, as codes are unpacked. Zero if there is none, or if x should stay an index."""
    divisor = int(y.value) if isinstance(y, Const) and y.dtype != FLOAT and not as_index(x) else 0
    return divisor.bit_length() - 1 if divisor > 0 and divisor.bit_count() == 1 else 0


def _integer_division(x: Expr, y: Expr, mode: str) -> Expr:
    if (shift := _shift_for(x, y)) and (mode == "floor" or x.dtype == torch.uint8):
        return op("shift_right", x, shift)
    quotient = op("truncated_div", x, y)
    if mode == "trunc" or x.dtype == torch.uint8:
        return quotient
    return quotient - cast(_signs_differ(op("truncated_mod", x, y), y), x.dtype)


def _signs_differ(remainder: Expr, divisor: Expr) -> Expr:
    return op("ne", remainder, 0) & op("ne", op("lt", remainder, 0), op("lt", divisor, 0))


def _divide(x: Expr, y: Expr, mode: str | None = None) -> Expr:
    if mode is None:
        return x / y
    if x.dtype != FLOAT:
        return _integer_division(x, y, mode)
    if mode == "trunc":
        return op("trunc", x / y)
    remainder = op("fmod", x, y)  # without it the quotient is whole, but for rounding
    whole = op("round", (x - remainder) / y) - cast(_signs_differ(remainder, y), FLOAT)
    return op("where", op("eq", y, 0), x / y, whole)


def _ignoring_nan(name: str, x: Expr, y: Expr) -> Expr:
    return op("where", op("ne", x, x), y, op("where", op("ne", y, y), x, op(name, x, y)))


def _fmod(x: Expr, y: Expr) -> Expr:
    return op("fmod" if x.dtype == FLOAT else "truncated_mod", x, y)


def _remainder(x: Expr, y: Expr) -> Expr:
    if shift := _shift_for(x, y):
        return x & (2**shift - 1)
    return op("where", _signs_differ(_fmod(x, y), y), _fmod(x, y) + y, _fmod(x, y))


def _power(x: Expr, exponent: Expr) -> Expr:
    n = exponent.value if isinstance(exponent, Const) else math.nan
    if n in range(1, 9):
        half = _power(x, const(n // 2, x.dtype)) if n > 1 else x
        return x if n == 1 else half * half * x if n % 2 else half * half
    if x.dtype != FLOAT:
        raise Unsupported("an integer power")
    if n in (-1, -2):
        return const(1, FLOAT) / _power(x, const(-n, FLOAT))
    if n in (0.5, -0.5, 1.5, -1.5):
        return _power(op("sqrt" if n > 0 else "rsqrt", x), const(abs(2 * n), FLOAT))
    return op("pow", x, exponent)


def _clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else op("maximum", x, low)
    return x if high is None else op("minimum", x, high)


def _on_booleans(name: str, logical: str) -> Callable[[Expr, Expr], Expr]:
    return lambda x, y: op(logical if x.dtype == torch.bool else name, x, y)


def _rounding(name: str) -> Callable[[Expr], Expr]:
    return lambda x: op(name, x) if x.dtype == FLOAT else x


_add, _multiply = _on_booleans("add", "or"), _on_booleans("mul", "and")

for _name in """neg abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh asinh acosh
atanh erf erfc erfinv lgamma sigmoid mish""".split():
    elementwise(_name, functools.partial(op, _name))
for _name in ("floor", "ceil", "trunc", "round.default"):
    elementwise(_name, _rounding(_name.partition(".")[0]))
for _name in ("and", "or", "xor"):
    elementwise(f"bitwise_{_name} __{_name}__ logical_{_name}", functools.partial(op, _name), 2)
elementwise("bitwise_not logical_not", functools.partial(op, "not"))
elementwise("bitwise_left_shift __lshift__", functools.partial(op, "shift_left"), 2)
elementwise("bitwise_right_shift __rshift__", functools.partial(op, "shift_right"), 2)
for _name in ("atan2", "hypot", "copysign"):
    elementwise(_name, functools.partial(op, _name), 2)
elementwise("maximum max.other", _on_booleans("maximum", "or"), 2)
elementwise("minimum min.other", _on_booleans("minimum", "and"), 2)
elementwise("fmax", functools.partial(_ignoring_nan, "maximum"), 2)
elementwise("fmin", functools.partial(_ignoring_nan, "minimum"), 2)
elementwise("add", lambda x, y, alpha: _add(x, _multiply(y, const(alpha, y.dtype))), 2)
elementwise("sub", lambda x, y, alpha: x - y * alpha, 2)
elementwise("rsub", lambda x, y, alpha: y - x * alpha, 2)
elementwise("mul prims.mul", _multiply, 2)
elementwise("div true_divide", _divide, 2)
elementwise("floor_divide", functools.partial(_divide, mode="floor"), 2)
elementwise("fmod", _fmod, 2)
elementwise("remainder", _remainder, 2)
elementwise("pow", _power, 2)
elementwise("reciprocal", lambda x: const(1, FLOAT) / x)
elementwise("clamp", _clamp, 3)
elementwise("hardtanh", _clamp, 3)
elementwise("clamp_min", lambda x, low: _clamp(x, low, None), 2)
elementwise("clamp_max", lambda x, high: _clamp(x, None, high), 2)
elementwise("sign sgn", lambda x: cast(op("gt", x, 0), x.dtype) - cast(op("lt", x, 0), x.dtype))
elementwise("relu", lambda x: op("maximum", x, 0))
elementwise(
    "softplus", lambda x, beta, limit: op("where", op("gt", x * beta, limit), x, op("softplus", x * beta) / beta)
)
elementwise("silu", lambda x: x * op("sigmoid", x))
elementwise("clone _to_copy prims.convert_element_type lift_fresh_copy", lambda x, *_: x)
elementwise("copy", lambda _, source, *options: source, 2)
elementwise("fill", lambda _, value: value, 2)


@rule("tanh")
def _tanh(lowering: Lowering, out: Meta, x: Tensor) -> Tensor:
    name = "tanh_bfloat16" if lowering.node_dtype == torch.bfloat16 else "tanh"
    return lowering.define(out, lambda at: op(name, broadcast(x, at, FLOAT)))


@rule("gelu")
def _gelu(lowering: Lowering, out: Meta, source: Tensor, approximate: str) -> Tensor:
    def value(at: Any) -> Expr:
        x = source[at]
        if approximate == "tanh":  # (1 + tanh u) / 2 = sigmoid 2u
            scale = 2 * math.sqrt(2 / math.pi)
            return x * op("sigmoid", x * (scale + scale * 0.044715 * (x * x)))
        if lowering.node_dtype == torch.bfloat16:
            return op("gelu_bfloat16", x)
        return 0.5 * x * (1 + op("erf", x * math.sqrt(0.5)))

    return lowering.define(out, value)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(lowering: Lowering, out: list[Meta], x: Tensor, *statistics: Any) -> list[Tensor]:
    gamma, beta, mean, variance, _, eps = statistics
    per_channel = Meta.dense(mean.shape, FLOAT)
    scale = lowering.define(per_channel, lambda at: op("rsqrt", variance[at] + eps) * (gamma[at] if gamma else 1))
    y = lowering.define(out[0], lambda at: (x[at] - mean[at[1:2]]) * scale[at[1:2]] + (beta[at[1:2]] if beta else 0))
    return [y, mean, scale]  # only a backward pass reads the last two


def _comparison(name: str, lowering: Lowering, out: Meta, x: Tensor, y: Any) -> Tensor:
    dtype = torch.result_type(x.meta.empty(), y.meta.empty() if isinstance(y, Tensor) else y)
    if dtype.is_floating_point and not isinstance(y, Tensor):
        y = torch.tensor(y, dtype=dtype).item()  # PyTorch rounds the number to the tensor's dtype first
    dtype = torch.int8 if dtype == torch.bool else dtype
    return lowering.define(out, lambda at: op(name, broadcast(x, at, dtype), broadcast(y, at, dtype)))


for _name in COMPARISONS:
    rule(_name)(functools.partial(_comparison, _name))


@rule("isnan")
def _isnan(lowering: Lowering, out: Meta, x: Tensor) -> Tensor:
    return lowering.define(out, lambda at: op("ne", x[at], x[at]))


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(lowering: Lowering, out: Meta, condition: Tensor, x: Any, y: Any) -> Tensor:
    def value(at: Any) -> Expr:
        return op(
            "where", broadcast(condition, at, torch.bool), broadcast(x, at, out.dtype), broadcast(y, at, out.dtype)
        )

    return lowering.define(out, value)


@rule("masked_fill")
def _masked_fill(lowering: Lowering, out: Meta, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(lowering, out, mask, value, x)


def _filled(names: str, value: Callable[..., Any]) -> None:
    @rule(*names.split())
    def lower(lowering: Lowering, out: Meta, *args: Any) -> Tensor:
        return lowering.define(out, lambda _: const(torch.tensor(value(*args), dtype=out.dtype).item(), out.dtype))


_filled("zeros zeros_like new_zeros empty empty_like new_empty empty_strided empty_permuted", lambda *_: 0)
_filled("ones ones_like new_ones", lambda *_: 1)
_filled("scalar_tensor", lambda value, *_: value)
_filled("full full_like", lambda _, value, *options: value)
_filled("new_full", lambda _, size, value, *options: value)


@rule("eye")
def _eye(lowering: Lowering, out: Meta, *_: Any) -> Tensor:
    return lowering.define(out, lambda at: op("eq", *map(position, at)))


def _arange(lowering: Lowering, out: Meta, start: Any, step: Any) -> Tensor:
    return lowering.define(out, lambda at: cast(position(at[0]), out.dtype) * step + start)


rule("arange.default")(lambda lowering, out, *_: _arange(lowering, out, 0, 1))
rule("arange.start")(lambda lowering, out, start, *_: _arange(lowering, out, start, 1))
rule("arange.start_step")(lambda lowering, out, start, _, step, *options: _arange(lowering, out, start, step))
rule("prims.iota")(lambda lowering, out, _, start, step, *options: _arange(lowering, out, start, step))
