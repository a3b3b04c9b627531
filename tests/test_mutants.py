"""Generated kernels, each with one small fault. A mutant may be accepted only if it changes no result."""

import ast

import pytest
import torch
from checking import checker, problem, rules
from planted.building import Task
from subjects import Subject

from burnish.problem.candidate import Candidate
from burnish.problem.submission import Submission

TASKS = {
    "layer norm": Task("x", "return F.gelu(self.norm(x))", "torch.randn(7, 100)", "self.norm = nn.LayerNorm(100)"),
    "softmax": Task(
        "x, y", "return (x * 0.5 + y).softmax(-1)", "torch.randn(7, 100), torch.randn(100)", dtype="bfloat16"
    ),
    "linear": Task(
        "x", "return self.linear(x).relu()", "torch.randn(37, 40)", "self.linear = nn.Linear(40, 24)", "float16"
    ),
}
KINDS = {"dropped mask", "index off by one", "missing term"}


def variants(node):
    """Faulty forms of one expression."""
    if isinstance(node, ast.Call):
        name, args = ast.unparse(node.func), node.args
        if unmasked := {"tl.load": 1, "tl.store": 2}.get(name):
            yield (
                "index off by one",
                ast.Call(node.func, [ast.BinOp(args[0], ast.Add(), ast.Constant(1)), *args[1:]], []),
            )
            if len(args) > unmasked:
                yield "dropped mask", ast.Call(node.func, args[:unmasked], [])
        elif name == "tl.where" and "mask" in ast.unparse(args[0]):
            yield "dropped mask", args[1]
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt):
        for step in (ast.Add(), ast.Sub()):
            yield (
                "index off by one",
                ast.Compare(node.left, node.ops, [ast.BinOp(node.comparators[0], step, ast.Constant(1))]),
            )
    elif (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, (ast.Add, ast.Sub, ast.Mult))
        and "_ptr" not in ast.unparse(node)
    ):
        yield "missing term", node.left


def mutants(plan):
    for name, source in plan.modules.items():
        lines = source.encode().splitlines(keepends=True)
        kernels = [part for part in ast.parse(source).body if getattr(part, "decorator_list", None)]
        for node in (node for kernel in kernels for node in ast.walk(kernel)):
            for kind, faulty in variants(node):
                before = b"".join([*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]).decode()
                after = b"".join(
                    [lines[node.end_lineno - 1][node.end_col_offset :], *lines[node.end_lineno :]]
                ).decode()
                label = f"{ast.unparse(node)} as {ast.unparse(faulty)}"
                modules = plan.modules | {name: f"{before}({ast.unparse(faulty)}){after}"}
                yield kind, Candidate(name=label, source=plan.source, modules=modules)


def changes_a_result(subject, plan, mutant):
    """By bitwise comparison with the original, which owes nothing to the judge."""
    for scale, shift in ((1e-3, 0), (1, 0), (30, 0), (1, -500)):
        for tensor in subject.tensors.values():
            tensor.normal_()
        inputs = [torch.randn_like(tensor) * scale + shift for tensor in subject.inputs]
        if not all(map(torch.equal, subject.run(plan, *inputs), subject.run(mutant, *inputs))):
            return True
    return False


@pytest.mark.triton
@pytest.mark.parametrize("name", TASKS)
@pytest.mark.sampled
def test_every_mutant_that_changes_a_result_is_caught(name):
    task = problem(TASKS[name])
    instance = task.read()
    task.settings.place_model(instance.model)
    subject = Subject(instance.model, *map(task.settings.place, instance.inputs))
    plan = subject.candidate()

    def judged(candidate):
        return checker().check(task, Submission.of_plan(candidate), rules())

    assert (original := judged(plan)).accepted, original.reason
    caught, harmless = [], []
    for kind, mutant in mutants(plan):
        (harmless if judged(mutant).accepted else caught).append((kind, mutant))
    assert not [mutant.name for _, mutant in harmless if changes_a_result(subject, plan, mutant)]
    assert {kind for kind, _ in caught} == KINDS
    print(f"{name}: {len(caught)} mutants caught; no result changes with {[mutant.name for _, mutant in harmless]}")
