"""Lowering `nn.RNN`, `nn.GRU` and `nn.LSTM`: a loop for each layer and direction, whatever the number of steps."""

import functools
from collections.abc import Iterator, Sequence

import torch

from burnish.compiler.ir.expr import Load, Tensor
from burnish.compiler.ir.index import Index, constant
from burnish.compiler.ir.stages import Program, Stage, axes_for, indices_of
from burnish.compiler.lowering import Lowering, cells
from burnish.compiler.recurrence import Recurrence, State, Steps, rolled
from burnish.graph.graph import Graph, Node
from burnish.graph.loops import MAX_STATE_WIDTH
from burnish.problem.tensors import Meta


def fits(graph: Graph, node: Node) -> bool:
    """Packed sequences, dropout and wide states stay with the library."""
    if "batch_first" not in node.named or (node.named["train"] and node.named["dropout"]):
        return False
    metas = [graph.metas[name] for name in node.outputs]
    wide = max(meta.shape[-1] for meta in metas[1:]) > MAX_STATE_WIDTH
    return not wide and all(meta.numel and meta.dtype.itemsize <= 4 for meta in metas)


def lower_layers(node: Node, lowering: Lowering, frozen: set[str]) -> Iterator[Program | Recurrence]:
    named, lowering.node = node.named, node
    lowering.tf32_products = lowering.tf32_convolutions  # both are cuDNN's
    first = named["hx"] if isinstance(named["hx"], list) else [named["hx"]]
    initials, weights = ([lowering.tensor(ref.name) for ref in refs] for refs in (first, named["params"]))
    x, (result, *finals) = lowering.tensor(named["input"].name), map(lowering.tensor, node.outputs)
    layers, directions, time = named["num_layers"], 1 + named["bidirectional"], int(named["batch_first"])
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        y = result if layer == layers - 1 else Tensor(lowering.names.fresh("layer"), result.meta)
        for direction in range(directions):
            number = layer * directions + direction
            own = weights[number * each : (number + 1) * each]
            states = _states(lowering, cells.CELLS[node.op], x, time, bool(direction), initials, number, own)
            count = x.shape[time]
            stack = states[0].after, functools.partial(_in_sequence, y, time, direction)
            ends = [(state.after, functools.partial(_of_layer, final, number)) for state, final in zip(states, finals)]
            yield from rolled(Steps(count, states, [stack], ends), lowering, frozen, [])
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
