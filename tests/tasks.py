"""A small task in each of the field's formats."""

import json

import torch
from commands import write

SEPARATOR = "#" * 146

DEFINITION = {
    "name": "scaled_rows",
    "op_type": "norm",
    "axes": {
        "rows": {"type": "var"},
        "F": {"type": "const", "value": 24},
        "half": {"type": "expr", "expression": "F // 2"},
    },
    "inputs": {
        "x": {"shape": ["rows", "F"], "dtype": "float32"},
        "rstd": {"shape": ["rows", "1"], "dtype": "float32"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "half"], "dtype": "float32"}, "total": {"shape": ["rows"], "dtype": "float32"}},
    "reference": (
        "import torch.nn.functional as F\n\n"
        "def run(x, rstd, scale):\n"
        "    return {'total': x.sum(-1), 'y': F.silu(x[:, :12]) * rstd * scale}\n"
    ),
}
WORKLOADS = [
    {"uuid": f"w{rows}", "axes": {"rows": rows}, "inputs": {"scale": {"type": "scalar", "value": 0.5}}}
    for rows in (5, 9)
]


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def sol(folder, definition=DEFINITION, workloads=WORKLOADS):
    write(folder / "definition.json", json.dumps(definition, indent=1))
    write(folder / "workload.jsonl", lines(workloads))
    return folder


def flashinfer(root):
    traces = ({"definition": "scaled_rows", "workload": workload, "solution": None} for workload in WORKLOADS)
    write(root / "workloads/norm/scaled_rows.jsonl", lines(traces))
    return write(root / "definitions/norm/scaled_rows.json", json.dumps(DEFINITION))


def solution(path, source, **spec):
    fields = {"entry_point": "code/main.py::go", "languages": ["pytorch"]} | spec
    sources = [{"path": "code/main.py", "content": source}]
    return write(path, json.dumps({"name": "s", "definition": "scaled_rows", "spec": fields, "sources": sources}))


def gpumode(folder):
    write(folder.parent / "helpers.py", "OFFSET = 1.5\n")
    write(
        folder / "reference.py",
        """
        import torch
        from utils import OFFSET

        def generate_input(size, masked, seed):
            generator = torch.Generator(device="cuda").manual_seed(seed)
            x = torch.randn(size, 16, device='cuda', generator=generator)
            return x, {"weight": torch.randn(16, 16).cuda()}, {"masked": bool(masked)}

        def ref_kernel(data):
            x, weights, config = data
            layer = torch.nn.Linear(16, 16, bias=False).to(x.device)
            layer.weight = torch.nn.Parameter(weights["weight"])
            return (layer(x) + OFFSET).relu() if config["masked"] else layer(x) + OFFSET
        """,
    )
    write(
        folder / "task.yml",
        """
        files:
          - {"name": "submission.py", "source": "@SUBMISSION@"}
          - {"name": "utils.py", "source": "../helpers.py"}
          - {"name": "reference.py", "source": "reference.py"}
        benchmarks:
          - {"size": 20, "masked": False, "seed": 1}
        """,
    )
    return folder


def robust(folder):
    source = """
        import torch

        class AutogradFunction(torch.autograd.Function):
            backward_fn = None

            @staticmethod
            def forward(ctx, x, weight, power):
                ctx.save_for_backward(x, weight)
                ctx.power = power
                return forward_fn(x, weight, power)

            @staticmethod
            def backward(ctx, gradient):
                return *AutogradFunction.backward_fn(gradient, *ctx.saved_tensors, ctx.power), None

        def forward_fn(x, weight, power):
            return (x * weight) ** power

        class Model(torch.nn.Module):
            def __init__(self, width, power=2):
                super(Model, self).__init__()
                self.weight, self.power = torch.nn.Parameter(torch.randn(width)), power

            def forward(self, x, fn=forward_fn):
                return fn(x, self.weight, self.power)

        def get_inputs(rows=1, width=1):
            return [torch.randn(rows, width, requires_grad=True)]
    """
    config = {
        "single_input_configs": [{"rows": 3}],
        "single_init_configs": [{}],
        "single_shared_configs": [{"width": 4}],
    }
    config |= {
        "multi_input_configs": [{"rows": 3}, {"rows": 6}],
        "multi_init_configs": [{"power": 3}],
        "multi_shared_configs": [{"width": 4}],
    }
    for way in ("forward", "backward"):
        write(folder / f"func_{way}.py", source)
        write(folder / f"config_{way}.json", json.dumps(config))
    return folder


SHIFTED = "import torch\n\ndef shifted(x, by=1.0):\n    return x.tanh() + by\n"


def tritonbench(path):
    test = """
def test_shifted():
    results = {"test_case_1": shifted(torch.randn(70, device="cuda"))}
    results["test_case_2"] = shifted(results["test_case_1"].view(7, 10), by=2.0)
    return results

if __name__ == "__main__":
    test_results = test_shifted()
    print(test_results)
"""
    return write(path, f"{SHIFTED}\n{SEPARATOR}\n{test}")


def groups(path):
    write(path.with_suffix(".json"), "[3, 8]")
    return write(
        path,
        """
        import json, pathlib, torch

        class Model(torch.nn.Module):
            def forward(self, x, dim):
                return x.cumsum(dim)

        def get_input_groups():
            return [[torch.randn(n, 2), 0] for n in json.loads(pathlib.Path(__file__).with_suffix(".json").read_text())]
        """,
    )


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 5)

    def forward(self, x, *, gate):
        return self.linear(x) * gate.sigmoid()


def exported(path):
    model = Gated()
    torch.export.save(torch.export.export(model, (torch.randn(4, 6),), {"gate": torch.randn(4, 5)}), path)
    return model
