"""Lowering `nn.RNN`, `nn.GRU` and `nn.LSTM`: a loop for each layer and direction, whatever the number of steps."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from burnish.compiler.ir.expr import Load, Tensor
from burnish.compiler.ir.index import Index, constant
from burnish.compiler.ir.stages import Program, Stage, axes_for, indices_of
from burnish.compiler.lowering import Lowering, Unsupported, cells
from burnish.compiler.recurrence import Recurrence, State, Steps
from burnish.compiler.rolling import rolled
from burnish.graph.graph import Graph, Node
from burnish.graph.loops import MAX_STATE_WIDTH
from burnish.problem.tensors import Meta

MAX_SPREAD_BYTES, MAX_SPREAD_ROWS = 2048, 64
"""A state's row, and their number, that a wavefront may still take where no loop can."""


@dataclass(frozen=True)
class Layers:
    """One call's tensors. Each layer has a number for each of its directions."""

    kind: str
    x: Tensor
    result: Tensor
    initials: list[Tensor]
    finals: list[Tensor]
    weights: list[list[Tensor]]  # by number
    depth: int
    directions: int
    time: int  # the dimension

    @classmethod
    def of(cls, node: Node, lowering: Lowering) -> "Layers":
        named, lowering.node = node.named, node
        lowering.tf32_products = lowering.tf32_convolutions  # both are cuDNN's
        first = named["hx"] if isinstance(named["hx"], list) else [named["hx"]]
        initials, weights = ([lowering.tensor(ref.name) for ref in refs] for refs in (first, named["params"]))
        x, (result, *finals) = lowering.tensor(named["input"].name), map(lowering.tensor, node.outputs)
        depth, directions = named["num_layers"], 1 + named["bidirectional"]
        each = len(weights) // (depth * directions)
        grouped = [weights[start : start + each] for start in range(0, len(weights), each)]
        return cls(node.op, x, result, initials, finals, grouped, depth, directions, int(named["batch_first"]))

    def output_of(self, layer: int, lowering: Lowering) -> Tensor:
        return self.result if layer == self.depth - 1 else Tensor(lowering.names.fresh("layer"), self.result.meta)


def fits(graph: Graph, node: Node) -> bool:
    """Packed sequences, dropout and very wide states stay with the library."""
    if "batch_first" not in node.named or (node.named["train"] and node.named["dropout"]):
        return False
    metas = [graph.metas[name] for name in node.outputs]
    if not all(meta.numel and meta.dtype.itemsize <= 4 for meta in metas):
        return False
    rows, width = metas[-1].shape[1:]
    plain = metas[1].shape == metas[-1].shape  # with no projection
    spreads = plain and rows <= MAX_SPREAD_ROWS and width * metas[-1].dtype.itemsize <= MAX_SPREAD_BYTES
    return width <= MAX_STATE_WIDTH or spreads


def lower_layers(layers: Layers, lowering: Lowering, frozen: set[str]) -> Iterator[Program | Recurrence]:
    x, time, cell = layers.x, layers.time, cells.CELLS[layers.kind]
    if layers.initials[-1].shape[-1] > MAX_STATE_WIDTH:
        raise Unsupported("a state that is too wide for one program")
    for layer in range(layers.depth):
        y = layers.output_of(layer, lowering)
        for direction in range(layers.directions):
            number = layer * layers.directions + direction
            states = _states(lowering, cell, x, time, bool(direction), layers.initials, number, layers.weights[number])
            stack = states[0].after, functools.partial(_in_sequence, y, time, direction)
            ends = [(s.after, functools.partial(_of_layer, final, number)) for s, final in zip(states, layers.finals)]
            yield from rolled(Steps(x.shape[time], states, [stack], ends), lowering, frozen, [])
        x = y


def _states(
    lowering: Lowering,
    cell: cells.Cell,
    x: Tensor,
    time: int,
    backwards: bool,
    initials: Sequence[Tensor],
    number: int,
    weights: Sequence[Tensor],
) -> list[State]:
    """Lowers the cell for all steps at once, as if the states before each were known."""

    def advance(x: torch.Tensor, states: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
        x = x.movedim(time, 0)
        projection = weights.pop() if len(weights) % 2 else None
        weights[1] = weights[1].T
        h, *others = cells.step(cell, x.flip(0) if backwards else x, states, *weights)
        return [h if projection is None else h @ projection.T, *others]

    metas = [Meta.dense((x.shape[time], *initial.shape[1:]), initial.meta.dtype) for initial in initials]
    before = [Tensor(lowering.names.fresh("state"), meta) for meta in metas]
    after = lowering.apply(advance, x, before, [weights[0], _transposed(lowering, weights[1]), *weights[2:]])
    starts = [
        lowering.define(Meta.dense(t.shape[1:], t.meta.dtype), functools.partial(_of_layer, t, number))
        for t in initials
    ]
    return list(map(State, before, after, starts))


def _transposed(lowering: Lowering, weight: Tensor) -> Tensor:
    """With the results' axis innermost, a thread adds up its own products."""
    target = Tensor(
        lowering.names.fresh(f"{weight.name}_transposed"), Meta.dense(weight.shape[::-1], weight.meta.dtype)
    )
    axes = axes_for(target.shape)
    lowering.stages.append(Stage(target, axes, weight[indices_of(axes)[::-1]], pinned=True))
    return target


def _in_sequence(y: Tensor, time: int, direction: int, step: Index, at: Sequence[Index]) -> Load:
    row, column = at
    step = step * -1 + (y.shape[time] - 1) if direction else step
    column += direction * y.shape[-1] // 2
    return y[(row, step, column) if time else (step, row, column)]


def _of_layer(states: Tensor, number: int, at: Sequence[Index]) -> Load:
    return states[(constant(number), *at)]
