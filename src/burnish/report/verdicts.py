"""Checks and profiles for the terminal."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from burnish.judge.foreign.finding import Finding
from burnish.judge.foreign.protocol import KernelFacts
from burnish.judge.verdict import Timing
from burnish.report.tables import duration, table
from burnish.search.checking import fast_p
from burnish.search.profiling import Profile, RegionProfile

_SHOWN = 10


def _times(name: str, timing: Timing) -> list[str]:
    return [name, duration(timing.in_graph), duration(timing.plain)]


def _headline(finding: Finding) -> Text:
    if not finding.accepted:
        return Text.assemble(
            (f"{finding.candidate}: {finding.outcome}", "bold red"), f": {finding.reason.rstrip('.')}."
        )
    speed = f", {finding.speedup:.2f}x the speed of {finding.best_baseline}" if finding.speedup else ""
    return Text.assemble((f"{finding.candidate}: accepted", "bold green"), f"{speed}.")


def _remarks(finding: Finding) -> list[str]:
    if not finding.accepted:
        return [*finding.notes, *[f"--seed {finding.seed} repeats these values."] * bool(finding.trial)]
    lines = [f"Judged against {finding.basis}."]
    if finding.error is not None:
        lines = [
            f"Against {finding.basis}, its error is {finding.error:.1e} "
            f"and the reference's is {finding.reference_error:.1e}."
        ]
    lines.append(f"Trials passed: {', '.join(finding.trials)}.")
    lines += [f"Held out, and passed: {'; '.join(finding.held_out)}."] * bool(finding.held_out)
    limits = ["the example's sizes"] * (finding.constraints.sizes == "fixed") + [
        "finite values"
    ] * finding.constraints.finite
    lines += [f"Verified only for {' and '.join(limits)}."] * bool(limits)
    if finding.sol_score is not None:
        lines.append(f"The floor is {duration(finding.floor)}, and its SOL score {finding.sol_score:.2f}.")
    if finding.custom_share:
        lines.append(f"Its own kernels take {finding.custom_share:.0%} of its GPU time.")
    if finding.megahertz and finding.megahertz[0] < 0.9 * finding.megahertz[1]:
        lines.append(f"The GPU's clock moved between {finding.megahertz[0]} and {finding.megahertz[1]} MHz meanwhile.")
    return [*lines, *finding.notes, *["It ran with no sandbox."] * (not finding.sandboxed)]


def finding_view(finding: Finding, times: bool = True) -> RenderableType:
    parts: list[RenderableType] = [_headline(finding)]
    if finding.timing and times:
        rows = [_times(name, timing) for name, timing in (*finding.baselines.items(), ("candidate", finding.timing))]
        parts.append(table(["", "in a CUDA graph", "plain call"], rows))
    return Group(*parts, *(Text(f"  {line}") for line in _remarks(finding)))


def findings_view(findings: Sequence[Finding]) -> RenderableType:
    parts = [*map(finding_view, findings)]
    if len(findings) > 1:
        shares = ", ".join(f"fast_{p} {share:.2f}" for p, share in fast_p(findings).items())
        parts.append(Text(f"{sum(map(bool, findings))} of {len(findings)} accepted; {shares}.", "bold"))
    return Group(*parts)


def _few(items: Sequence[str]) -> str:
    return ", ".join(items[:2]) + (f" and {len(items) - 2} more" if len(items) > 2 else "")


def _region_row(region: RegionProfile) -> list[str]:
    where = [_few(region.modules), _few([Path(line).name for line in region.lines]), region.bound]
    times = map(duration, (region.seconds, region.floor, max(region.above_floor, 0)))
    return [region.label, *where, f"{region.repeats}" * (region.repeats > 1), *times]


def _kernel_lines(kernel: KernelFacts) -> Text:
    name = kernel.name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
    launches = f" in {kernel.launches} launches" * (kernel.launches > 1)
    heading = f"{name[:70]}{'…' * (len(name) > 70)}: {duration(kernel.seconds)}{launches}"
    return Text.assemble((heading, "bold"), f"\n  {kernel.diagnosis}" * bool(kernel.diagnosis))


def profile_view(profile: Profile) -> RenderableType:
    rows = [
        [*_times(name, timing), f"{profile.sol_scores[name]:.2f}" if name in profile.sol_scores else ""]
        for name, timing in profile.timings.items()
    ]
    parts: list[RenderableType] = [
        Text(f"{profile.problem} on {profile.device}", "bold"),
        table(["", "in a CUDA graph", "plain call", "SOL score"], rows),
    ]
    if profile.floor is not None:
        most = profile.ceilings
        parts.append(
            Text(
                f"The floor is {duration(profile.floor)}, and eager mode is bound by {profile.bound}. Measured here: "
                f"{most.bytes_per_second / 1e9:,.0f} GB/s, {most.half_flops / 1e12:.3g} TFLOP/s in 16 bits and "
                f"{most.float_flops / 1e12:.3g} in 32."
            )
        )
    if profile.regions:
        headers = ["region", "module", "line", "bound by", "repeats", "eager", "floor", "above the floor"]
        parts.append(table(headers, map(_region_row, profile.regions[:_SHOWN]), left=4))
    parts += map(_kernel_lines, profile.kernels[:_SHOWN])
    if (hidden := max(len(profile.regions), len(profile.kernels)) - _SHOWN) > 0:
        parts.append(Text(f"--json has {hidden} more."))
    if profile.candidate is not None:
        parts.append(finding_view(profile.candidate, times=False))
    return Group(*parts, *map(Text, profile.notes))
