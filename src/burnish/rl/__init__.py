"""For people who train models to write kernels: rewards and episodes on the judge, and examples from past searches."""

from burnish.rl.environment import Environment, Episode, Step
from burnish.rl.reward import Reward

__all__ = ["Environment", "Episode", "Reward", "Step"]
