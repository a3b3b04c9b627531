"""A few steps of GRPO with TRL, rewarded by Burnish's judge. It needs `pip install '.[grpo]'`.

python examples/grpo.py examples/kernels/rmsnorm.py --steps 3
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from burnish.rl import Environment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("problems", nargs="+", help="tasks in any format that Burnish reads, or folders of them")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--group", type=int, default=8, help="replies to each prompt")
parser.add_argument("--tokens", type=int, default=512, help="the most in one reply")
parser.add_argument("--any-code", action="store_true", help="also reward right answers in plain PyTorch")
parser.add_argument("--output", default="grpo", help="the folder for the trained model")
options = parser.parse_args()

gpu = torch.cuda.is_available()
config = GRPOConfig(
    options.output,
    max_steps=options.steps,
    num_generations=options.group,
    per_device_train_batch_size=options.group,
    max_completion_length=options.tokens,
    logging_steps=1,
    report_to="none",
    use_cpu=not gpu,
    bf16=gpu,
)
with Environment(*options.problems, require_kernel=not options.any_code) as environment:
    prompts = Dataset.from_list(environment.rows())
    GRPOTrainer(options.model, reward_funcs=environment.reward, args=config, train_dataset=prompts).train()
