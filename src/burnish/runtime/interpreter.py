"""Repairs to Triton's CPU interpreter, which holds bfloat16 as integers and mishandles it."""

import dataclasses
import functools
from typing import Any

import torch

_LIBDEVICE = """exp expm1 log10 log1p sin cos tan asin acos atan sinh cosh asinh acosh atanh erfc trunc rint pow atan2
fmod erfinv lgamma hypot copysign""".split()


@functools.cache
def repair() -> None:
    """Make bfloat16 casts, arithmetic and products exact, supply libdevice, and let scalars bound loops."""
    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot
    patch_tensor = interpreter._patch_lang_tensor

    def widen(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(value: Any) -> Any:
        rounded = torch.from_numpy(np.array(value.data, np.float32)).bfloat16()
        return handle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)

    def cast_impl(self: Any, value: Any, dtype: Any) -> Any:
        return narrow(widen(value)) if dtype.scalar == tl.bfloat16 else cast(self, widen(value), dtype)

    def binary_op(self: Any, left: Any, right: Any, op: Any) -> Any:
        result = binary(self, widen(left), widen(right), op)
        return narrow(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def create_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(self, widen(left), widen(right), *rest)

    def create_assert(self: Any, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise IndexError(message)

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.binary_op, builder.create_dot = cast_impl, binary_op, create_dot
    builder.create_assert = create_assert
    builder.get_bf16 = lambda self, value: narrow(handle(np.array([value], np.float32), tl.float32))
    interpreter._patch_lang_tensor = patch_lang_tensor

    _spare_idle_work(interpreter)
    _remember_types_of_shapes(tl.core)

    def through_torch(function: Any) -> Any:
        def apply(*tiles: Any) -> Any:
            result = function(*(torch.from_numpy(np.array(tile.handle.data)) for tile in tiles))
            return tl.tensor(
                handle(result.numpy(), tl.float32), max(tiles, key=lambda tile: tile.handle.data.size).type
            )

        return apply

    for name in _LIBDEVICE:
        setattr(libdevice, name, through_torch(torch.round if name == "rint" else getattr(torch, name)))


def _spare_idle_work(interpreter: Any) -> None:
    """Half of its time goes to overflow checks that it then drops, and to patching Triton again for every call."""
    builder, patch, launch = interpreter.interpreter_builder, interpreter._patch_lang, interpreter.GridExecutor.__call__
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patched: set[int] = set()  # the modules whose functions the present launch has called

    def patch_once(function: Any) -> Any:
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_types_of_shapes(core: Any) -> None:
    """Every operation builds those of its operands and its result again."""
    type_of = core._type_for_tuple_values
    of_shape = functools.cache(lambda sizes: type_of(list(sizes)))

    def remembered(values: Any, fields: Any = None) -> Any:
        sizes = tuple(value.value if type(value) is core.constexpr else value for value in values)
        return (
            of_shape(sizes) if fields is None and all(type(size) is int for size in sizes) else type_of(values, fields)
        )

    core._type_for_tuple_values = remembered
