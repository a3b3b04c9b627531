"""From the judge's verdict to a number."""

from dataclasses import dataclass

from burnish.judge.foreign.finding import Finding


@dataclass(frozen=True, kw_only=True)
class Reward:
    """What a kernel earns. It also takes the verdicts of `burnish.check`."""

    correct: float = 0.3
    speed: float = 1.0  # for each multiple of the best baseline's speed
    most_speedup: float = 4.0  # so that no one problem decides a batch
    own_kernels: float = 0.5  # times the share of its GPU time in kernels of its own
    wrong: float = 0.0  # for code that runs and gives a wrong result

    def __call__(self, finding: Finding) -> float:
        if not finding.accepted:
            return self.wrong if finding.outcome == "wrong" else 0.0
        speedup = min(finding.speedup or 0, self.most_speedup)
        return self.correct + self.speed * speedup + self.own_kernels * (finding.custom_share or 0)
