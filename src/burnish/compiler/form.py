"""The choices about a region that come before any schedule."""

from dataclasses import dataclass

from burnish.compiler.lowering.packings import Packing


@dataclass(frozen=True)
class Form:
    """A way to lower a region."""

    library: bool = False  # whether contractions are left to PyTorch's libraries
    packing: Packing | None = None
    recomputes: bool = False  # whether cheap work, such as a shallow product or a norm, is repeated and not stored
    slides: bool = True  # whether windows get their own skeleton, or share kernels with reductions instead
    streams: bool = False  # whether chains of contractions share a kernel
    overlaps: bool = False  # whether each kernel starts before the one before it has ended
    spreads: bool = False  # whether recurrent layers are spread over the card, as a wavefront
    walks: bool = False  # whether a convolution walks down its rows, and takes a pool with it
