"""Models from transformers and PEFT, unmodified."""

import copy
import os

import peft
import pytest
import torch
import transformers
from commands import burnish, burnish_json, python_without_burnish
from subjects import DEVICE, QUICK, Subject

import burnish as library
from burnish.backend import outcomes

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::burnish.FallbackWarning")]
OPTIONS = {"target": "h100", "budget": 8} if DEVICE == "cpu" else {"budget": 15}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def adapted(model, name="default"):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    if isinstance(model, peft.PeftModel):
        return model.add_adapter(name, config)
    return peft.get_peft_model(model, config).eval()


def test_generation_with_a_static_cache_runs_our_kernels():
    torch.compiler.reset()
    outcomes.clear()
    model, prompt = llama().to(DEVICE), torch.randint(3, 50, (1, 6), device=DEVICE)
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(prompt, disable_compile=True, **settings)
    config = transformers.CompileConfig(backend="burnish", mode=None, options=OPTIONS)
    config._compile_all_devices = True
    assert torch.equal(model.generate(prompt, compile_config=config, **settings), expected)
    (outcome,) = outcomes
    assert outcome.result.winner == "plan" and outcome.result.candidate.modules


@pytest.mark.slow
def test_kernels_for_a_prompt_fill_a_new_cache_and_leave_decoding_to_transformers():
    model, prompt = llama().to(DEVICE), torch.randint(3, 50, (1, 6), device=DEVICE)
    fast = library.optimize(model, prompt, use_cache=True, **OPTIONS)
    with torch.no_grad():
        _, got, expected = (own(prompt, use_cache=True) for own in (fast, fast, model))
        assert library.result_of(fast).candidate.modules and not library.fallbacks(fast)
        (name,) = got.keys() - {"logits"}
        torch.testing.assert_close(*(model(prompt[:, :1], **{name: own[name]}).logits for own in (got, expected)))
    graphs, settings = [], {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static"}
    config = transformers.CompileConfig(backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    with pytest.warns(library.FallbackWarning):
        for _ in range(2):
            assert fast.generate(prompt, compile_config=config, **settings).shape == (1, 10)
    assert len(graphs) == 1 and library.fallbacks(fast) == 2  # the prompts, which now come with a cache


@pytest.mark.slow
def test_a_folder_with_an_adapter_becomes_a_package(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    adapted(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "it's tuned")
    options = [text for name, value in OPTIONS.items() for text in (f"--{name}", value)]
    sizes = ["--set", "batch=3", "--set", "length=7"]
    result = burnish_json("optimize", f"hf:{tmp_path}/it's tuned", "-o", tmp_path / "fast", *sizes, *options)
    assert result["winner"] == "plan"
    code = f"""
        import fast, torch
        from fast import problem

        model = problem.Model().to("{DEVICE}").eval()
        inputs = {{k: v.to("{DEVICE}") if torch.is_tensor(v) else v for k, v in problem.get_inputs().items()}}
        quick = fast.warmup(fast.apply(model, strict=True))
        with torch.no_grad():
            got, expected = quick(**inputs), model(**inputs)
            assert type(got) is type(expected) and fast.fallbacks(quick) == 0 and quick.config.vocab_size == 50
            kept = inputs["attention_mask"].bool()
            torch.testing.assert_close(got.logits[kept], expected.logits[kept], rtol=1e-4, atol=1e-4)
            quick.save_pretrained("saved")
            quick(**inputs)
            assert fast.apply(model).generate(inputs["input_ids"][:1], max_new_tokens=2).shape == (1, 9)
    """
    python_without_burnish(code, tmp_path, TRITON_INTERPRET=os.environ.get("TRITON_INTERPRET", "0"))
    assert (tmp_path / "saved/adapter_model.safetensors").exists()


def test_a_language_model_takes_any_batch_length_and_padding():
    model, dims = llama(), {0: torch.export.Dim("batch", max=3), 1: torch.export.Dim("length", max=20)}
    ids = torch.randint(50, (2, 6))
    subject = Subject(Logits(model), ids, torch.ones_like(ids), dynamic=[dims, dims])
    assert subject.left_to_pytorch == []
    subject.assert_right(subject.first(), QUICK[:1])


def test_a_folder_that_holds_no_model(tmp_path):
    done = burnish("optimize", f"hf:{tmp_path}", "--device", "cpu")
    assert done.returncode == 2 and str(tmp_path) in done.stderr and "Traceback" not in done.stderr


def test_a_changed_adapter_or_configuration_is_noticed():
    model, ids = adapted(llama()).to(DEVICE), torch.randint(50, (2, 5), device=DEVICE)
    adapted(model, "other")
    optimized = library.optimize(model.eval(), input_ids=ids, use_cache=False, strict=True, **OPTIONS)
    changes = [
        lambda own: own.set_adapter("other"),
        lambda own: own.base_model.disable_adapter_layers(),
        lambda own: own.merge_adapter(),
        lambda own: setattr(own.config, "num_hidden_layers", 0),
    ]
    for change in changes:
        fast = copy.deepcopy(optimized)
        with torch.no_grad():
            got, expected = (own(input_ids=ids, use_cache=False).logits for own in (fast, model))
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
            change(fast)
            with pytest.raises(library.FallbackError):
                fast(input_ids=ids, use_cache=False)
        assert library.fallbacks(fast) == 1


PRETRAINED = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
    "microsoft/resnet-18": transformers.AutoModelForImageClassification,
}


@pytest.mark.skipif("BURNISH_TEST_PRETRAINED" not in os.environ, reason="downloads weights, and takes minutes")
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_weights_keep_their_predictions(name):
    torch.compiler.reset()
    outcomes.clear()
    model = PRETRAINED[name].from_pretrained(name).to(DEVICE)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(2, 3, 7, 7).repeat_interleave(32, 2).repeat_interleave(32, 3)}
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(name)(["The capital of France is a"], return_tensors="pt")
    inputs = {key: tensor.to(DEVICE) for key, tensor in inputs.items()}
    with torch.no_grad():
        got, expected = torch.compile(model, backend="burnish")(**inputs)[0], model(**inputs)[0]
    assert torch.equal(got.argmax(-1), expected.argmax(-1)) and any(own.result for own in outcomes)
    torch.testing.assert_close(got, expected, rtol=1e-2 if got.is_cuda else 1e-4, atol=1e-2 if got.is_cuda else 1e-3)


@pytest.mark.slow
def test_generation_from_a_package_runs_our_kernels_for_every_token(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    options = [text for name, value in OPTIONS.items() for text in (f"--{name}", value)]
    sizes = ["--set", "generate=True", "--set", "batch=2", "--set", "length=16"]
    assert (
        burnish_json("optimize", f"hf:{tmp_path}/base", "-o", tmp_path / "fast", *sizes, *options)["winner"] == "plan"
    )
    code = f"""
        import fast, torch, transformers
        from fast import plan, test_package

        model = transformers.LlamaForCausalLM.from_pretrained("base").to("{DEVICE}")
        quick, steps, run = fast.apply(model), [], plan.run
        plan.run, plan.REPLAY = lambda *given: steps.append(1) or run(*given), False
        prompt = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]], device="{DEVICE}")
        settings = dict(cache_implementation="static", max_cache_len=16, min_new_tokens=6)
        settings |= dict(attention_mask=prompt.sign(), max_new_tokens=6)
        assert torch.equal(quick.generate(prompt, **settings), model.generate(prompt, disable_compile=True, **settings))
        assert quick.get_compiled_call(None) == quick.__call__
        assert (len(steps), fast.fallbacks(quick)) == (5, 1)  # the prompt goes to the original
        test_package.test_matches_the_original_with_other_weights()
    """
    python_without_burnish(code, tmp_path, TRITON_INTERPRET=os.environ.get("TRITON_INTERPRET", "0"))
