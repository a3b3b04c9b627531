"""Tables for the terminal, and the same as Markdown for a package's report. Users' text is never read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from burnish.judge import baselines
from burnish.judge.verdict import Timing
from burnish.search.result import OURS, Result, Sequel


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:#.4g}".rstrip(".") + f" {unit}"


def _size(nbytes: int | None) -> str:
    return "-" if nbytes is None else f"{nbytes / 2**20:,.1f} MiB"


def _error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], style: box.Box = box.SIMPLE_HEAD, left: int = 1
) -> Table:
    """Columns with nothing in them are left out."""
    cells = [list(row) for row in rows]
    shown = [place for place in range(len(headers)) if any(row[place] not in ("", "-") for row in cells)]
    result = Table(box=style, show_header=any(headers))
    for place in shown:
        result.add_column(headers[place], justify="left" if place < left else "right", overflow="fold")
    for row in cells:
        result.add_row(*(Text(row[place].replace("|", "¦")) for place in shown))
    return result


def headline(result: Result) -> str:
    if result.machine.target:
        if result.winner != "plan":
            return "No kernels could be generated and checked, so the package holds the original model."
        return (
            f"Untimed: compiled for {result.machine.target} and checked in Triton's interpreter, but never run on it."
        )
    if result.winner != "plan":
        kept = "the original model" if result.winner == baselines.EAGER else result.winner
        return f"Nothing faster found: the result is {kept}."
    return f"{result.speedup:.2f}x the speed of {result.best_baseline}, the fastest PyTorch path tried."


def _timing_rows(result: Result) -> list[list[str]]:
    verdict = result.verdict
    errors = (
        {baselines.EAGER: verdict.reference_error, OURS: verdict.error if result.winner == "plan" else None}
        if verdict
        else {}
    )
    eager = result.timings.get(baselines.EAGER)

    def row(name: str, timing: Timing | None) -> list[str]:
        if timing is None or eager is None:
            return [name, "failed" if name in result.failures else "untimed", "", "", "", _error(errors.get(name))]
        plain = duration(timing.plain) if timing.in_graph else ""
        speed = f"{eager.seconds / timing.seconds:.2f}x"
        return [name, duration(timing.seconds), speed, plain, _size(timing.peak_bytes), _error(errors.get(name))]

    names = [name for name in baselines.ALL if name in result.timings or name in result.failures or name in errors]
    rows = [row(name, result.timings.get(name)) for name in (*names, OURS)]
    return rows + [["floor", duration(result.floor), "", "", "", ""]] * (result.floor is not None)


def sequel_remarks(sequel: Sequel) -> list[str]:
    gain = f"{sequel.gain:.2f}x the speed of the compiler's result" if sequel.gain else "the compiler's result stands"
    lines = [f"{sequel.accepted} of {sequel.attempts} further attempts passed" + f": {gain}" * (not sequel.alone) + "."]
    if sequel.requests:
        cost = "at an unknown price" if sequel.cost is None else f"for ${sequel.cost:.2f}"
        lines.append(f"This run made {sequel.requests} requests, of {sequel.tokens:,} tokens, {cost}.")
    if sequel.start and not sequel.start.accepted:
        lines.append(f"Your kernel did not pass ({sequel.start.outcome}): {sequel.start.reason.rstrip('.')}.")
    if sequel.patch:
        lines.append(
            f"The patch makes your kernel {f'{sequel.patch_gain:.2f}x as fast' if sequel.patch_gain else 'pass'}."
        )
    elif sequel.start and sequel.start.accepted:
        lines.append("Nothing made your kernel faster, so there is no patch.")
    return lines


def _remarks(result: Result) -> list[str]:
    lines = sequel_remarks(result.sequel) if result.sequel else []
    if result.winner == "plan" and result.candidate and result.verdict:
        lines += [f"Rewrites: {', '.join(result.candidate.rewrites)}."] * bool(result.candidate.rewrites)
        lines.append(f"Errors are against {result.verdict.basis}. Trials passed: {', '.join(result.verdict.trials)}.")
        lines += [f"Left to PyTorch: {', '.join(result.left_to_pytorch)}."] * bool(result.left_to_pytorch)
    plain = {name: timing.plain for name, timing in result.timings.items() if timing.plain}
    if result.winner == "plan" and plain and 1.05 * min(plain.values()) < plain[OURS]:
        lines.append("As one plain call it is slower, for the host's launches. Use a CUDA graph to get the gain.")
    lines += [f"{name} {reason}" for name, reason in result.failures.items()] + result.notes
    lines += ["The budget ran out, so a larger --budget may find more."] * result.exhausted
    return [*lines, "From the store." if result.from_store else f"Found in {result.seconds:.1f} s, baselines aside."]


def result_view(result: Result, style: box.Box = box.SIMPLE_HEAD, most_regions: int | None = 8) -> Group:
    title = Text(f"{result.problem} on {result.machine.target or result.machine.device}", "bold")
    if result.sequel and result.sequel.alone:
        return Group(title, *map(Text, _remarks(result)))
    parts: list[RenderableType] = [
        title,
        table(["", "time", "against eager", "plain call", "extra memory", "error"], _timing_rows(result), style),
    ]
    if regions := sorted(result.regions, key=lambda region: -region.repeats * (region.before or 0))[:most_regions]:
        rows = (
            [
                r.label,
                r.chosen or "PyTorch",
                f"{r.repeats}" * (r.repeats > 1),
                *map(duration, (r.before, r.after, r.floor)),
            ]
            for r in regions
        )
        parts.append(table(["region", "runs as", "repeats", "before", "after", "floor"], rows, style, left=2))
    return Group(*parts, Text(headline(result), "bold"), *map(Text, _remarks(result)))


def markdown(result: Result) -> str:
    console, machine = Console(width=10000, color_system=None), result.machine
    blocks = []
    for part in result_view(result, box.MARKDOWN, None).renderables:
        with console.capture() as captured:
            console.print(part)
        blocks.append(captured.get().strip().replace("<", "&lt;"))
    blocks.append(f"Burnish {machine.burnish}, PyTorch {machine.torch}, Triton {machine.triton or 'absent'}.")
    return "# " + "\n\n".join(blocks) + "\n"
