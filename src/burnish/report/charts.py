"""Where the marks of the page's plots go. The template draws them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from burnish.device.ceilings import Ceilings
from burnish.graph.floor import Work
from burnish.report.lineage import Lineage, seconds_of
from burnish.report.tables import duration
from burnish.search.result import RegionResult

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 480, 62, 470, 12, 40
LEAST_INTENSITY = 0.25
"""Operations for each byte. Only products are counted, so work with none is drawn here, to show its bandwidth."""


@dataclass
class Scale:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = True

    @classmethod
    def around(cls, values: Iterable[float], start: float, end: float) -> "Scale":
        low, *_, high = sorted([*values] * 2)
        margin = max((high / low) ** 0.06, 1.1)
        return cls(low / margin, high * margin, start, end)

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(own) if self.logarithmic else own for own in (self.low, self.high, value))
        return round(self.start + (at - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self, label: Callable[[float], str]) -> list[tuple[float, str]]:
        """The densest round values of which there are at most seven."""
        powers = range(
            math.floor(math.log10(self.low if self.logarithmic else 1)), math.ceil(math.log10(self.high)) + 1
        )
        if self.logarithmic:
            steps = (
                [1, 1.1, 1.2, 1.3, 1.4, 1.6, 1.8, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9],
                [1, 1.5, 2, 3, 5, 7],
                [1, 2, 5],
                [1],
            )
            choices = [[step * 10.0**power for power in powers for step in own] for own in steps]
            choices.append([10.0**power for power in powers[:: len(powers) // 7 + 1]])
        else:
            choices = [[n * step * 10.0**power for n in range(9)] for power in powers for step in (1, 2, 5)]
        inside = ([value for value in values if self.low <= value <= self.high] for values in choices)
        return [(self(value), label(value)) for value in next(values for values in inside if len(values) <= 7)]


@dataclass
class Chart:
    height: int
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[tuple[str, list[tuple[float, float]]]] = field(default_factory=list)  # each with its style
    dots: list[tuple[str, float, float, str]] = field(default_factory=list)  # style, place and tooltip
    labels: list[tuple[float, float, str]] = field(default_factory=list)  # each ends at its place


@dataclass(frozen=True)
class Placed:
    """Something to put under the roof."""

    name: str
    work: Work
    before: float | None
    after: float | None


def _rate(value: float) -> str:
    power = min(max(int(math.log10(value) // 3), 0), 5)
    return f"{value / 1000**power:.3g} {' kMGTP'[power]}".strip()


def roofline(ceilings: Ceilings, items: Sequence[Placed]) -> Chart | None:
    points = []
    for item in (item for item in items if item.work.nbytes and (item.before or item.after)):
        flops = max(item.work.half_flops + item.work.float_flops, LEAST_INTENSITY * item.work.nbytes)
        times = {style: own for style, own in (("before", item.before), ("after", item.after)) if own}
        points.append((item.name, flops / item.work.nbytes, flops, times))
    if not points:
        return None
    roofs = {"16-bit": ceilings.half_flops, "32-bit": ceilings.float_flops}
    bandwidth, height = ceilings.bytes_per_second, 330
    intensities = [intensity for _, intensity, _, _ in points]
    x = Scale.around(
        [*intensities, min(roofs.values()) / bandwidth / 8, max(roofs.values()) / bandwidth * 8], LEFT, RIGHT
    )
    rates = [flops / own for _, _, flops, times in points for own in times.values()]
    y = Scale.around([*rates, x.low * bandwidth, 1.5 * max(roofs.values())], height - BOTTOM, TOP)
    chart = Chart(height, "operations per byte", "operations per second", x.ticks("{:g}".format), y.ticks(_rate))
    for name, rate in roofs.items():
        corners = [(x.low, x.low * bandwidth), (rate / bandwidth, rate), (x.high, rate)]
        chart.lines.append(("roof", [(x(across), y(up)) for across, up in corners]))
        chart.labels.append((RIGHT - 2, y(rate) + (-5 if rate == max(roofs.values()) else 13), name))
    for name, intensity, flops, times in points:
        chart.lines.append(("move", [(x(intensity), y(flops / own)) for own in times.values()]))
        chart.dots += [
            (style, x(intensity), y(flops / own), f"{name}: {duration(own)}") for style, own in times.items()
        ]
    return chart


def _short(seconds: float) -> str:
    number, unit = duration(seconds).split()
    return f"{float(number):g} {unit}"


def progress(region: RegionResult, lineage: Lineage) -> Chart | None:
    """Each candidate's time in the order of the search, and the best so far. Rejected ones lie along the top."""
    trials, height = list(lineage.trials.values()), 230
    if not (times := [own for own in map(seconds_of, trials) if own]):
        return None
    levels = {name: own for name, own in (("PyTorch", region.before), ("floor", region.floor)) if own}
    x = Scale(0.5, len(trials) + 0.5, LEFT, RIGHT, logarithmic=False)
    y = Scale.around([*times, *levels.values()], height - BOTTOM, TOP + 12)
    chart = Chart(height, "candidate", "", x.ticks("{:g}".format), y.ticks(_short))
    for name, level in levels.items():
        chart.lines.append(("level", [(LEFT, y(level)), (RIGHT, y(level))]))
        chart.labels.append((RIGHT - 2, y(level) - 4, name))
    best: list[tuple[float, float]] = []
    for number, trial in enumerate(trials, 1):
        own, verdict = seconds_of(trial), trial.verdict
        style = "after" if own and verdict.accepted else "before" if own else "rejected"
        chart.dots.append((style, x(number), y(own) if own else TOP, f"{number}: {verdict.outcome}, {duration(own)}"))
        if own and verdict.accepted and (not best or y(own) > best[-1][1]):
            best += [(x(number), up) for up in (*(last[1] for last in best[-1:]), y(own))]
    chart.lines.append(("best", best + [(RIGHT, last[1]) for last in best[-1:]]))
    return chart
