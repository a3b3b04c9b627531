"""The training environment: rewards and episodes, on the real judge."""

import pytest
from checking import SANDBOXED
from commands import write

from burnish import BurnishError
from burnish.judge.foreign.finding import Finding
from burnish.judge.foreign.protocol import KernelFacts
from burnish.judge.verdict import Timing
from burnish.problem.fences import python_in
from burnish.rl import Environment, Reward

TASK = """
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            return x * 2

    def get_inputs():
        return [torch.randn(64)]
"""
KERNEL = """```python
import torch
import triton
import triton.language as tl

@triton.jit
def double(x, y):
    places = tl.arange(0, 64)
    tl.store(y + places, tl.load(x + places) * 2)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        double[(1,)](x, y)
        return y
```"""
LAZY = "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x + x\n"


@pytest.mark.triton
def test_rewards_and_an_episode(tmp_path):
    with Environment(write(tmp_path / "double.py", TASK), against="eager", sandbox=SANDBOXED) as environment:
        (row,) = environment.rows()
        assert row["problem"] == "double" and "return x * 2" in row["prompt"][0]["content"]
        replies = [[{"role": "assistant", "content": text}] for text in (KERNEL, LAZY, "I cannot.", KERNEL)]
        rewards = environment.reward(prompts=[row["prompt"]] * 4, completions=replies, problem=["double"] * 4)
        assert rewards[0] == rewards[3] >= Reward.correct and rewards[1:3] == [0, 0]

        episode = environment.reset("double", turns=2)
        first = episode.step(KERNEL.replace("* 2", "* 3"))
        assert (first.reward, first.done, first.verdict.outcome) == (0, False, "wrong")
        assert episode.messages[-1] == {"role": "user", "content": first.feedback} and "output 0" in first.feedback
        second = episode.step(KERNEL)
        assert second.done and episode.returns(0.5) == [second.reward / 2, second.reward] and second.reward > 0
        with pytest.raises(BurnishError, match="episode is over"):
            episode.step(KERNEL)
        with pytest.raises(BurnishError, match="no problem named 'triple'"):
            environment.reset("triple")


def test_the_reward_grows_with_speed_and_with_the_share_of_own_kernels():
    def earned(seconds, own):
        kernels = [
            KernelFacts(name="a", seconds=own, custom=True),
            KernelFacts(name="b", seconds=1 - own, custom=False),
        ]
        baselines = {"eager": Timing(plain=9), "torch.compile": Timing(plain=2)}
        return Reward()(Finding(outcome="accepted", timing=Timing(plain=seconds), baselines=baselines, kernels=kernels))

    assert [earned(2, 0), earned(1, 0), earned(1, 0.5), earned(0.01, 1)] == pytest.approx([1.3, 2.3, 2.55, 4.8])
    assert [Reward(wrong=0.1)(Finding(outcome=outcome)) for outcome in ("wrong", "refused", "crashed")] == [0.1, 0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        "ModelNew = 1\n",
        "Here:\r\n```python\r\nModelNew = 1\r\n```\r\nRun it with\r\n```\r\npython it.py\r\n```",
        "<think>\n```python\nModelNew = 0\n```\n</think>\n  ```py\n  ModelNew = 1\n  ```",
        "```python\nModelNew = 0\n```\nNo, rather:\n```python\nModelNew = 1\n```",
    ],
)
def test_the_code_in_a_reply(reply):
    assert python_in(reply) == "ModelNew = 1\n"
