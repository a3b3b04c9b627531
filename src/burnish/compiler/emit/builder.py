"""Building a kernel's tile IR. Each step goes in the outermost block where its operands exist."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from burnish.compiler.emit.tiles import Block, Define, Descriptor, Effect, Kernel, Step, Tile, Update
from burnish.compiler.ir.expr import Tensor


def literal(text: Any) -> Tile:
    return Tile(str(text), literal=True)


class Builder:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.bodies: list[list[Step]] = [kernel.body]
        self.known: list[dict[Any, Tile]] = [{}]  # what each open block has worked out, by whatever it stands for

    @property
    def depth(self) -> int:
        return len(self.bodies) - 1

    def recall(self, key: Any) -> Tile | None:
        return next((known[key] for known in reversed(self.known) if key in known), None)

    def remember(self, key: Any, tile: Tile) -> Tile:
        self.known[tile.depth][key] = tile
        return tile

    def parameter(self, argument: Tensor | Descriptor) -> Tile:
        tensors = self.kernel.tensors
        name = f"{argument.name}_ptr" if isinstance(argument, Tensor) else f"{argument.tensor.name}_blocks"
        while tensors.setdefault(name, argument) != argument:
            name += "_"
        return literal(name)

    def constant(self, name: str, value: int) -> Tile:
        while self.kernel.constants.setdefault(name, value) != value:
            name += "_"
        return literal(name)

    def define(
        self,
        form: str,
        *operands: Tile | int,
        name: str | None = None,
        hint: str = "t",
        dims: frozenset[int] | None = None,
        wide: bool | None = None,
        here: bool = False,
    ) -> Tile:
        """A value. With a `name` it gets its own line; `here` keeps it in the innermost block, as a new variable."""
        tiles = tuple(operand if isinstance(operand, Tile) else literal(operand) for operand in operands)
        key = (form, *(tile.hint if tile.literal else tile for tile in tiles))
        if not here and (known := self.recall(key)) is not None:
            return known
        result = Tile(
            name or hint,
            frozenset().union(*(tile.dims for tile in tiles)) if dims is None else dims,
            self.depth if here else max((tile.depth for tile in tiles), default=0),
            wide=any(tile.wide for tile in tiles) if wide is None else wide,
        )
        self.bodies[result.depth].append(Define(result, form, tiles, name is not None))
        return result if here else self.remember(key, result)

    def effect(self, form: str, *operands: Tile) -> None:
        self.bodies[-1].append(Effect(form, operands))

    def comment(self, text: str) -> None:
        self.effect(f"# {text}")

    def update(self, targets: Sequence[Tile], values: Sequence[Tile]) -> None:
        self.bodies[-1].append(Update(tuple(targets), tuple(values)))

    def current(self, variable: Tile) -> Tile:
        """A variable that an open block updates. What is computed from it must not move out of that block."""
        return self.define("{}", variable, here=True, hint=variable.hint)

    @contextlib.contextmanager
    def block(self, form: str, *operands: Tile | int, variable: str | None = None) -> Iterator[Any]:
        """A loop over `form`, yielding its variable; or, without one, a branch on `form`."""
        tiles = tuple(operand if isinstance(operand, Tile) else literal(operand) for operand in operands)
        counter = Tile(variable, depth=self.depth + 1, wide=any(tile.wide for tile in tiles)) if variable else None
        self.bodies.append([])
        self.known.append({})
        yield counter
        self.known.pop()
        body = self.bodies.pop()
        self.bodies[-1].append(Block(form, tiles, counter, body))
