"""Generation, training and memory on whole models, through the calls that users make. Prints a line of JSON.

    python benchmarks/whole_models.py generate [--budget 2m]
    python benchmarks/whole_models.py train gpt2|convnext_tiny|resnet50 [--autocast]
    python benchmarks/whole_models.py memory workloads/models/bert_base.py
    python benchmarks/whole_models.py large

It needs a GPU, transformers and torchvision. Weights are random. A search that waits for the card, or for cores,
loses its budget.
"""

import argparse
import contextlib
import copy
import functools
import gc
import json
import multiprocessing
import os
import runpy
import statistics
import time
import warnings

import torch
import torch.nn.functional as F

import burnish
from burnish import backend, torch_private
from burnish.device.lock import exclusive
from burnish.judge.baselines import EAGER, INDUCTOR_OPTIONS
from burnish.judge.timing import race
from burnish.runtime.trees import map_tensors
from burnish.store.store import default_home

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
LLAMA_1B |= {"vocab_size": 128256, "tie_word_embeddings": True}
PROMPT, NEW_TOKENS, CACHE = 128, 256, 512
STEPS, BATCHES = 200, 8
SMALL_CARD, CONTEXTS = 24 * 10**9, 2 * 10**9
DEVICE = "cuda"
held = []


@contextlib.contextmanager
def alone():
    """With the card to ourselves. It may be entered again."""
    default_home().mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext() if held else exclusive(default_home() / "gpu-0.lock"):
        held.append(True)
        try:
            yield
        finally:
            held.pop()


@contextlib.contextmanager
def timing():
    """A search that began now would wait for the card for ever."""
    with alone(), torch.compiler.set_stance("fail_on_recompile"):
        yield


def outline(result):
    kept = {"problem", "winner", "verdict", "timings", "failures", "notes", "seconds", "waited"}
    return result.model_dump(mode="json", include=kept)


def graphs():
    return [outline(own.result) if own.result else own.fallback for own in backend.outcomes]


def llama(**sizes):
    import transformers

    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype="bfloat16").eval()


def generate(options):
    import transformers

    model, static = llama(**LLAMA_1B), {"cache_implementation": "static", "max_cache_len": CACHE}
    prompt = torch.randint(3, model.config.vocab_size, (1, PROMPT), device=DEVICE)

    def tokens(model, settings, count):
        counts = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **counts, **settings)

    calls = []
    with model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True):
        tokens(model, static | {"disable_compile": True}, 2)
    through_backend = transformers.CompileConfig(backend="burnish", mode=None, options={"budget": options.budget})
    makers = {
        "burnish.optimize": lambda: (burnish.optimize(model, **calls[-1], budget=options.budget), static),
        "compiled": lambda: (copy.copy(model), static),
        "backend": lambda: (copy.copy(model), static | {"compile_config": through_backend}),
    }
    paths, row = {}, {"seconds_to_start": {}}
    warnings.simplefilter("ignore", burnish.FallbackWarning)  # the prompt goes to the original
    for name, make in makers.items():
        start = time.monotonic()
        paths[name] = make()
        with torch_private.autotuning_inside(alone):
            for count in (4, NEW_TOKENS):
                tokens(*paths[name], count)
        row["seconds_to_start"][name] = time.monotonic() - start
    row["graphs"] = [outline(burnish.result_of(paths["burnish.optimize"][0])), *graphs()]
    samples = {name: [] for name in paths}
    with timing():
        for _ in range(6):
            for name, path in paths.items():
                start = time.perf_counter()
                tokens(*path, NEW_TOKENS).cpu()
                samples[name].append(NEW_TOKENS / (time.perf_counter() - start))
    row["tokens_per_second"] = {name: statistics.median(own[1:]) for name, own in samples.items()}
    return row | {"fallbacks": burnish.fallbacks(paths["burnish.optimize"][0])}


def task(name):
    """A model, batches that it can learn by heart, and its loss. Nothing in a step is random."""
    torch.manual_seed(0)
    if name == "gpt2":
        import transformers

        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        model = transformers.GPT2LMHeadModel(config).to(DEVICE)
        model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
        texts = torch.randint(1000, (BATCHES, 8, 512), device=DEVICE)
        return model, [{"input_ids": ids, "labels": ids.clone()} for ids in texts], lambda output, number: output.loss
    import torchvision

    model = torchvision.models.get_model(name, **{"stochastic_depth_prob": 0.0} if "convnext" in name else {})
    labels = torch.randint(1000, (BATCHES, 32), device=DEVICE)
    images = [torch.randn(32, 3, 224, 224, device=DEVICE).to(memory_format=torch.channels_last) for _ in labels]
    model = model.to(DEVICE, memory_format=torch.channels_last)
    return model, [{"x": x} for x in images], lambda output, number: F.cross_entropy(output, labels[number])


class Trainer:
    def __init__(self, options, path):
        torch.backends.cudnn.benchmark = True
        model, self.batches, self.loss_of = task(options.model)
        self.autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16, options.autocast, False)
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=DEVICE == "cuda")
        self.model = model
        with self.autocast():
            if path == "burnish":
                self.model = burnish.optimize(model, **self.batches[0], train=True, budget=options.budget)
            elif path != EAGER:
                chosen = {key: value for key, value in INDUCTOR_OPTIONS[path].items() if key != "freezing"}
                self.model = torch.compile(model, dynamic=False, options=chosen or None)
        with torch_private.autotuning_inside(alone):
            self.losses = [self.step(0), self.step(1)]

    def step(self, number=0):
        with self.autocast():
            loss = self.loss_of(self.model(**self.batches[number]), number)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def curve(self):
        """The mean loss of each pass over the batches."""
        self.losses += [self.step(number % BATCHES) for number in range(2, STEPS)]
        return torch.stack(self.losses).view(-1, BATCHES).mean(1).tolist()


def train(options):
    """The baselines compile in other processes meanwhile, and then come from Inductor's cache."""
    start, spawn = time.monotonic(), multiprocessing.get_context("spawn")
    compiling = {name: spawn.Process(target=Trainer, args=(options, name), daemon=True) for name in options.against}
    for process in compiling.values():
        process.start()
    trainers = {"burnish": Trainer(options, "burnish")}
    row = {"seconds_to_start": time.monotonic() - start, "failures": {}}
    row["graphs"] = graphs()
    trainers[EAGER] = Trainer(options, EAGER)
    with timing():
        row["losses"] = {name: trainer.curve() for name, trainer in trainers.items()}
    for name, process in compiling.items():
        process.join(max(start + options.limit - time.monotonic(), 0))
        if process.exitcode == 0:
            trainers[name] = Trainer(options, name)
        else:
            row["failures"][name] = f"exit code {process.exitcode}" if process.exitcode else f"over {options.limit} s"
            process.kill()
    with timing():
        timings = race([trainer.step for trainer in trainers.values()], DEVICE, 1.0, both_ways=True)
    return row | {"timings": {name: timing.model_dump() for name, timing in zip(trainers, timings)}}


def peak(call):
    """Bytes, with the weights and all else that the process holds, from the first call to those that are replayed."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad(), alone():
        for _ in range(4):
            call()
    return torch.cuda.max_memory_allocated()


def loaded(file):
    problem = runpy.run_path(file)
    with torch.device(DEVICE):
        model, inputs = problem["Model"](*problem["get_init_inputs"]()).eval(), problem["get_inputs"]()
    return model, map_tensors(lambda tensor: tensor.to(DEVICE), inputs)


def eager_peak(file):
    model, inputs = loaded(file)
    return peak(lambda: model(*inputs))


def memory(options):
    """Each side has a process of its own, and so only its own libraries' workspaces."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        eager = pool.apply_async(eager_peak, [options.model])
        model, inputs = loaded(options.model)
        fast = burnish.optimize(model, *inputs, inplace=True, strict=True, budget=options.budget)
        return {
            "eager": eager.get(),
            "burnish": peak(lambda: fast(*inputs)),
            "result": outline(burnish.result_of(fast)),
        }


def large(options):
    """Llama 2's 7B, which is what transformers makes by default, on a prompt of 512 tokens. PyTorch's memory is capped
    here and in the worker, and what this process holds while the worker runs is reported."""
    share = (SMALL_CARD - CONTEXTS) / torch.cuda.mem_get_info()[1]
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{share}"
    torch.cuda.set_per_process_memory_fraction(share)
    model, meanwhile = llama(), []
    inputs = {"input_ids": torch.randint(model.config.vocab_size, (1, 512), device=DEVICE), "use_cache": False}
    chosen = {"budget": options.budget, "progress": lambda _: meanwhile.append(torch.cuda.memory_reserved())}
    fast = burnish.optimize(model, **inputs, inplace=True, strict=True, **chosen)
    used = peak(lambda: fast(**inputs))
    return {"held_meanwhile": max(meanwhile), "peak": used, "result": outline(burnish.result_of(fast))}


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (generate, train, memory, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--budget", default="2m", help="for each graph")
    parser.add_argument("--autocast", action="store_true", help="train in bf16")
    parser.add_argument("--against", nargs="*", choices=INDUCTOR_OPTIONS, default=list(INDUCTOR_OPTIONS))
    parser.add_argument("--limit", type=int, default=600, help="seconds that training's baselines may take to compile")
    options = parser.parse_args()
    row = vars(options) | {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(json.dumps(row | modes[options.mode](options)))
