"""Tensors without values, on which PyTorch works out a call's results, in terms of any sizes that vary."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from burnish import torch_private
from burnish.graph.graph import Graph, Node, map_refs, map_sizes
from burnish.problem import sizes
from burnish.problem.tensors import Meta


class StandIns:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._renew()

    def _renew(self) -> None:
        self.symbols = torch_private.Symbols({own.name: (own.low, own.high) for own in self.graph.sizes})
        self.known = {str(self.symbols.named[own.name]): own.size for own in self.graph.sizes}

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Raises ValueError if what is done within takes a size to be some particular number."""
        try:
            with self.symbols.dispatching():
                yield
        finally:
            if pinned := self.symbols.are_pinned():
                self._renew()
        if pinned:
            raise ValueError("PyTorch defines it only for fixed sizes")

    def _lifted(self, argument: Any) -> Any:
        return map_sizes(argument, lambda size: size.at(self.symbols.named))

    def empty(self, meta: Meta) -> torch.Tensor:
        return torch.empty_strided(*self._lifted((meta.shape, meta.strides)), dtype=meta.dtype, device="meta")

    def arguments(self, node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self._lifted((node.args, dict(node.kwargs)))
        args, kwargs = map_refs(given, lambda ref: self.empty(self.graph.metas[ref.name]))
        return args, kwargs | ({"device": torch.device("meta")} if "device" in node.named else {})

    def number(self, value: Any) -> Any:
        if isinstance(value, (torch.SymFloat, torch.SymBool)):
            raise ValueError(f"{value} depends on a size, and is no integer")
        return sizes.from_torch(value, self.known)

    def meta(self, tensor: torch.Tensor) -> Meta:
        return Meta.of(tensor).resized(self.number)
