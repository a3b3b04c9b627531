"""Regions, attempts and lessons for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from burnish.judge.foreign.protocol import printable
from burnish.report.tables import duration, table
from burnish.store.lessons import Lesson


def regions_view(profile: Mapping[str, Any]) -> RenderableType:
    rows = (
        [
            *(own[name] for name in ("region", "label", "bottleneck")),
            f"{own['repeats']}" * (own["repeats"] > 1),
            *(duration(own[name]) for name in ("seconds", "floor")),
            *([f"{own['attempts']}", f"{own['best']:.2f}x"] if own["attempts"] else ["", ""]),
        ]
        for own in profile["regions"]
    )
    headers = ["region", "what it does", "bound by", "repeats", "compiler's best", "floor", "attempts", "best"]
    times = ", ".join(f"{name} {duration(seconds)}" for name, seconds in profile["seconds"].items())
    return Group(
        Text(f"{profile['problem']} on {profile['device']}", "bold"), table(headers, rows, left=3), Text(times)
    )


def attempts_view(entries: Sequence[Mapping[str, Any]]) -> RenderableType:
    lines = []
    for own in entries:
        origin = f", from {own['parent']}" * bool(own["parent"]) + f", by {own['author']}"
        idea = f": {own['idea']}" * bool(own["idea"])
        heading = f"{own.get('file', own['region'])}: attempt {own['attempt']}{origin}{idea}"
        details = [own["verdict"]]
        details += [f"{k['name'][:70]}: {duration(k['seconds'])}. {k['diagnosis']}" for k in own.get("kernels", ())[:6]]
        lines.append(Text.assemble((printable(heading), "bold"), *(f"\n  {line}" for line in details)))
    return Group(*lines or [Text("Nothing has been tried yet.")])


def lessons_view(lessons: Sequence[Lesson]) -> RenderableType:
    rows = (
        [
            f"{own.id}",
            printable(own.technique),
            ", ".join(own.kinds),
            own.bottleneck,
            own.device,
            f"{own.gain or 0:.2f}x" * bool(own.gain),
        ]
        for own in lessons
    )
    headers = ["", "technique", "kinds", "bottleneck", "device", "gain"]
    return table(headers, rows, left=5) if lessons else Text("There are no lessons yet.")
