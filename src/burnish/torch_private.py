"""Every use of PyTorch's private API, so that a new release breaks one file.

The exception is `burnish.runtime`, which is copied into packages and so reaches for the little that it needs by
itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "pytree"]


def preload() -> None:
    """Import what capture and `torch.compile` need, so that forked workers start at once."""
    import torch._dynamo
    import torch.export._trace  # noqa: F401


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, in the schema's order, with defaults filled in."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(op._schema.arguments)
    }


def signature_of(op: OpOverload) -> str:
    """Its schema, without the name."""
    return "(" + str(op._schema).partition("(")[2]


def writes_arguments(op: OpOverload) -> bool:
    return op._schema.is_mutable


def is_always_view(op: OpOverload) -> bool:
    """Unlike composites such as `contiguous` and `to`, which may copy."""
    return op.is_view and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_view_of(view: torch.Tensor, source: torch.Tensor) -> bool:
    """Meta tensors have no addresses to compare."""
    return view.dtype == source.dtype and torch._C._is_alias_of(view, source)  # type: ignore[attr-defined]


def decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `op` through PyTorch's definition of it in simpler operators. `NotImplemented` if it has none."""
    from torch._decomp import decomposition_table

    result = op.decompose(*args, **kwargs)
    if result is NotImplemented and op in decomposition_table:
        return decomposition_table[op](*args, **kwargs)
    return result


class Symbols:
    """Integers that meta tensors can have as sizes, each within a range. PyTorch reasons about them as if above one."""

    def __init__(self, ranges: Mapping[str, tuple[int, int]]) -> None:
        self.named: dict[str, torch.SymInt] = {}
        if not ranges:
            return
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        self.known = ShapeEnv(duck_shape=False)
        for name, (low, high) in ranges.items():
            hint = max(high, 3)
            symbol = self.known.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
            self.known.constrain_symbol_range(symbol, max(low, 2), hint)
            self.named[name] = self.known.create_symintnode(symbol, hint=hint)  # type: ignore[assignment]

    def dispatching(self) -> contextlib.AbstractContextManager[Any]:
        """Only the meta functions that are written in Python take them."""
        from torch._dispatch.python import enable_python_dispatcher

        return enable_python_dispatcher() if self.named else contextlib.nullcontext()

    def are_pinned(self) -> bool:
        """Whether PyTorch has assumed that one of them equals something."""
        return bool(self.named) and any(guard.expr.is_Equality for guard in self.known.guards)


def symbols_in(value: Any) -> dict[str, tuple[int | None, float, float]]:
    """Those that a traced integer is, or that are dimensions of a traced tensor: each with its dimension, and with its
    bounds as far as Dynamo knows them."""
    found = {}
    for dim, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            bounds = size.node.shape_env.bound_sympy(size.node.expr)
            found[str(size)] = dim, float(bounds.lower), float(bounds.upper)
    return found


def inductor_options(options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Set Inductor's options globally. Dynamo reads `freezing` from there, not from `torch.compile`'s arguments."""
    from torch._inductor import config

    return config.patch(options)


@contextlib.contextmanager
def autotuning_inside(guard: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Make Inductor enter `guard`, which must be re-entrant, whenever it times a kernel, or cuDNN might."""
    from torch._inductor import lowering  # noqa: F401  # it registers the library's convolution
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.select_algorithm import AlgorithmSelectorCache, extern_kernels

    def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with guard():
                return function(*args, **kwargs)

        return call

    owner: Any = AlgorithmSelectorCache
    choices = owner.__dict__["benchmark_choices"]
    owner.benchmark_choices = classmethod(guarded(choices.__func__))
    vars(benchmarker)["benchmark_gpu"] = guarded(benchmarker.benchmark_gpu)
    vars(extern_kernels)["convolution"] = guarded(torch.convolution)
    try:
        yield
    finally:
        owner.benchmark_choices, vars(extern_kernels)["convolution"] = choices, torch.convolution
        del vars(benchmarker)["benchmark_gpu"]


def split_by_autograd(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    compiler: Callable[[str, torch.fx.GraphModule, int | None], Any],
    decompositions: dict[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """Dynamo's graph, run through what `compiler` makes of its "inference", or "forward" and "backward", ATen calls.
    That takes their inputs as one list. With a forward graph comes the number of its outputs before those it saves."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    results: dict[str, int] = {}

    def partition(*args: Any, num_fwd_outputs: int, **kwargs: Any) -> Any:
        results["forward"] = num_fwd_outputs
        return min_cut_rematerialization_partition(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)

    def compiling(kind: str) -> Callable[..., Any]:
        def compile_calls(calls: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
            compiled = compiler(kind, calls, results.get(kind))
            compiled._boxed_call = True
            return compiled

        return compile_calls

    return aot_autograd(
        inference_compiler=compiling("inference"),
        fw_compiler=compiling("forward"),
        bw_compiler=compiling("backward"),
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )(graph, examples)


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd watches a graph's first call with one."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def inductor(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile` would have made of Dynamo's graph."""
    return torch._dynamo.lookup_backend("inductor")(graph, list(examples))


def inductor_of_calls(calls: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The same for a graph of ATen calls, outside any compilation."""
    from torch._inductor import compile as compile_graph

    with torch.no_grad():
        return compile_graph(calls, [value.detach() if isinstance(value, torch.Tensor) else value for value in inputs])


def cpp_compiler() -> str | None:
    """The C++ compiler that `torch.compile` would use on the CPU."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return get_cpp_compiler()
    except (RuntimeError, OSError):
        return None


def avoid_shared_headers() -> None:
    """Inductor keeps its precompiled headers outside the cache folder that it is given."""
    from torch._inductor import config

    config.cpp_cache_precompile_headers = False


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch."""
    torch._foreach_copy_(targets, sources)


def spin(cycles: int) -> None:
    """Keep the current stream busy for that many cycles of the GPU's clock."""
    torch.cuda._sleep(cycles)


def scaled_product(left: torch.Tensor, right: torch.Tensor, scales: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """A product of fp8 matrices on the tensor cores, in bfloat16. `right` is column-major."""
    return torch._scaled_mm(left, right, *scales, out_dtype=torch.bfloat16)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Their checks branch on values."""
    kind = torch.distributions.Distribution
    before = kind._validate_args
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(before)
