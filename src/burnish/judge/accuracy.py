"""The accuracy rule: how far a float result may lie from the oracle's. `docs/accuracy.md` gives the reasons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

OVERALL = 2.0
"""Times the reference's own error."""
PER_ROW = 4.0
"""The same within one row, where fewer elements make both errors noisier."""
ROUNDINGS = 4 * torch.finfo(torch.float32).eps
NARROWEST_ROW = 64
"""Shorter rows are joined to their neighbours."""
NOISY = 100
"""When fewer elements than this carry the error, one draw cannot tell equal accuracy from worse."""
GROSS = 32.0
"""An excess that chance does not explain."""
_CHUNK = 2**24


@dataclass(frozen=True)
class Comparison:
    excess: float  # the error over what is allowed, overall or in the worst row: above 1 fails
    error: float  # relative to the oracle's norm
    reference_error: float
    support: float  # roughly how many elements carry the error
    void: bool  # whether zeros would have passed
    detail: str  # empty if it passes
    at: tuple[int, ...] = ()  # the element that `detail` names


def compare(
    got: torch.Tensor,
    reference: torch.Tensor,
    exact: Sequence[torch.Tensor],
    *,
    slack: float = ROUNDINGS,
    any_non_finite: bool = False,
) -> Comparison:
    """Judge `got`. Each row counts against the nearest of `exact`, which differ only where a near-tie was pinned.

    With `any_non_finite`, NaN may stand for an infinity, as it does once a sum has been reordered.
    """
    real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (got, reference, *exact)]
    width, shape, flat = _row_width(got), real[0].shape, [tensor.reshape(-1) for tensor in real]
    step = max(1, _CHUNK // width) * width
    parts = []
    for start in range(0, len(flat[0]), step):
        ours, theirs, *truths = (_rows(tensor[start : start + step].to(got.device), width) for tensor in flat)
        ignored = None
        if not bool((ours.sum() + theirs.sum() + truths[0].sum()).isfinite()):
            ignored, broken = _non_finite(ours, theirs, truths[0], any_non_finite, torch.finfo(got.dtype).max)
            if broken.any():
                at = int(broken.flatten().to(torch.uint8).argmax())
                values = f"{ours.flatten()[at]:.6g} where the reference has {theirs.flatten()[at]:.6g}"
                place = _place(start + at, shape)
                return Comparison(math.inf, math.inf, 0.0, 1.0, False, f"{values}, at {place}", tuple(place))
        errors = torch.stack([_norms(ours - truth, ignored) for truth in truths]).amin(0)
        parts.append(torch.stack([errors, _norms(theirs - truths[0], ignored), _norms(truths[0], ignored)]))
    if not parts:
        return Comparison(0.0, 0.0, 0.0, math.inf, True, "")

    error, reference_error, size = measures = torch.cat(parts, dim=2)  # each [2-norm or largest element, row]
    underflow = torch.finfo(got.dtype).tiny
    # A row may be as bad, for its size, as the reference's worst; or as bad outright as its typical one.
    worst_share = (reference_error / size).nan_to_num(0.0, 0.0).amax(1, keepdim=True).clamp(max=0.05)
    typical = reference_error.median(1, keepdim=True).values
    allowed_rows = PER_ROW * torch.maximum(torch.maximum(reference_error, worst_share * size), typical)
    row_excess = (error / (allowed_rows + 2 * slack * size + underflow * math.sqrt(width))).amax(0)
    figures = [*torch.linalg.vector_norm(measures[:, 0], dim=1), error[1].max(), row_excess.max()]
    total, reference_total, norm, largest, worst_row = torch.stack(figures).tolist()
    allowed = OVERALL * reference_total + slack * norm + underflow * math.sqrt(got.numel())
    scale, support, excess = norm or 1.0, (total / largest) ** 2 if total else math.inf, max(total / allowed, worst_row)
    found = Comparison(excess, total / scale, reference_total / scale, support, norm <= allowed, "")
    if excess <= 1:  # finding the worst element takes as long as all of the above
        return found
    row = int(row_excess.argmax())
    ours, truth = (flat[side][row * width :][:width].to(got.device, torch.float64) for side in (0, 2))
    at = row * width + int((ours - truth).abs().nan_to_num().argmax())
    sample = f"at {_place(at, shape)} it has {float(flat[0][at]):.7g} for {float(flat[2][at]):.7g}"
    if total / allowed >= worst_row:
        detail = f"the error is {total / scale:.2e} and the reference's is {reference_total / scale:.2e}; {sample}"
    else:
        detail = f"one row's error is {worst_row:.3g} times what is allowed; {sample}"
    if (wrong := int((row_excess > 1).sum())) and len(row_excess) > 1:
        first, last = (int(end) * width for end in (row_excess > 1).nonzero()[[0, -1], 0])
        span = f"between {_place(first, shape)} and {_place(min(last + width, len(flat[0])) - 1, shape)}"
        detail += f"; {wrong} of {len(row_excess)} rows are off" + f", {span}" * (wrong < len(row_excess))
    return replace(found, detail=detail, at=tuple(_place(at, shape)))


def unmasked(got: torch.Tensor, plain: Sequence[torch.Tensor], masked: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The reference's and the oracles' results, taken from `masked` wherever only `got` is finite."""
    plain, masked = ([tensor.to_dense().to(got.device) for tensor in side] for side in (plain, masked))
    skipped = got.isfinite() & ~plain[0].isfinite() & ~plain[1].isfinite() & masked[1].isfinite()
    return [torch.where(skipped, new, old) for old, new in zip(plain, masked)]


def passes_when_pooled(draws: Sequence[Comparison]) -> bool:
    """The rule over several noisy draws. Each counts equally, so that no single lucky reference decides."""
    shares = [1 - 1 / (1 + (OVERALL * draw.excess) ** 2) for draw in draws]
    return max(draw.excess for draw in draws) < GROSS and sum(shares) / len(shares) <= 1 - 1 / (1 + OVERALL**2)


def _row_width(tensor: torch.Tensor) -> int:
    last = max(tensor.shape[-1], 1) if tensor.dim() > 1 else 1
    return last * math.ceil(NARROWEST_ROW / last)


def _rows(flat: torch.Tensor, width: int) -> torch.Tensor:
    wide = flat.double()
    return (torch.nn.functional.pad(wide, (0, -len(flat) % width)) if len(flat) % width else wide).view(-1, width)


def _norms(rows: torch.Tensor, ignored: torch.Tensor | None) -> torch.Tensor:
    rows = rows if ignored is None else rows.masked_fill(ignored, 0)
    return torch.stack([torch.linalg.vector_norm(rows, order, dim=1) for order in (2, math.inf)]).nan_to_num(math.inf)


def _non_finite(
    ours: torch.Tensor, theirs: torch.Tensor, truth: torch.Tensor, any_non_finite: bool, largest: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements that have no error to measure, and those among them that are wrong."""

    def alike(other: torch.Tensor) -> torch.Tensor:
        loosely = other.isnan() | (other.isinf() & any_non_finite)
        return (ours == other) | (loosely & ~ours.isfinite())

    ignored = ~(ours.isfinite() & theirs.isfinite() & truth.isfinite())
    typical = truth.nan_to_num(0.0, 0.0, 0.0).abs().mean(1, keepdim=True)  # an element may be small by cancellation
    near_oracle = truth.isfinite() & ((ours - truth).abs() <= 0.02 * torch.maximum(truth.abs(), typical) + 1e-30)
    near_reference = theirs.isfinite() & ours.isfinite()
    at_the_edge = ours.isinf() & (truth * ours.sign() > (1 - 2**-10) * largest)  # one rounding decides the overflow
    return ignored, ignored & ~(alike(theirs) | alike(truth) | near_oracle | near_reference | at_the_edge)


def _place(flat_index: int, shape: torch.Size) -> list[int]:
    return [flat_index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]
