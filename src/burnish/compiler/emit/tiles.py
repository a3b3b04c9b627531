"""The tile IR: what one program of a kernel does, as steps on small blocks of values. Every skeleton lowers to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from burnish.compiler.ir.expr import Tensor


@dataclass(frozen=True, eq=False)
class Tile:
    """A value in a kernel: a scalar, or a block whose other dimensions have size one."""

    hint: str  # for its name, or its whole text if it is a literal or a parameter
    dims: frozenset[int] = frozenset()  # those that it varies along
    depth: int = 0  # how many blocks deep it is defined
    literal: bool = False
    wide: bool = False  # of an index: whether it has 64 bits


@dataclass(frozen=True)
class Define:
    """`result = form`, with no other effect. A form is Triton code with a `{}` for each operand."""

    result: Tile
    form: str
    operands: tuple[Tile, ...]
    named: bool  # whether it deserves a line of its own


@dataclass(frozen=True)
class Update:
    """Give new values, all at once, to tiles that are carried around a loop."""

    targets: tuple[Tile, ...]
    operands: tuple[Tile, ...]


@dataclass(frozen=True)
class Effect:
    form: str
    operands: tuple[Tile, ...]


@dataclass(frozen=True)
class Block:
    """A loop, if it has a `variable`, or else a branch."""

    form: str
    operands: tuple[Tile, ...]
    variable: Tile | None
    body: list["Step"]


Step = Define | Update | Effect | Block


def all_steps(body: Sequence[Step]) -> Iterator[Step]:
    for step in body:
        yield step
        if isinstance(step, Block):
            yield from all_steps(step.body)


@dataclass(frozen=True)
class Descriptor:
    """A window on a tensor, through which the tensor memory accelerator (TMA) copies whole blocks."""

    tensor: Tensor
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


@dataclass
class Kernel:
    name: str
    summary: str
    programs: int
    body: list[Step] = field(default_factory=list)
    tensors: dict[str, Tensor | Descriptor] = field(default_factory=dict)  # by parameter name
    constants: dict[str, int] = field(default_factory=dict)
    sizes: list[str] = field(default_factory=list)  # those that it is given at run time
    options: dict[str, int | bool] = field(default_factory=dict)
    writes: list[Tensor] = field(default_factory=list)
    swept: list[Tensor] = field(default_factory=list)  # those that its loops read from end to end
    exchanges: int = 0  # how often its programs wait for each other

    @property
    def tensor_names(self) -> dict[str, str]:
        """Of the tensor behind each parameter."""
        return {name: (arg.tensor if isinstance(arg, Descriptor) else arg).name for name, arg in self.tensors.items()}
