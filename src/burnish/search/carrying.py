"""Carrying an accepted kernel into a plan. This only writes text: the kernel's own code is not run here."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from burnish.device import cuda_cpp
from burnish.errors import BurnishError
from burnish.graph import classes, source
from burnish.graph.graph import Graph, Names, Ref, names_in
from burnish.graph.regions import Layout, Region
from burnish.judge.foreign.adapters import identifier
from burnish.judge.foreign.protocol import Fitting
from burnish.problem.candidate import Candidate
from burnish.problem.draft import Draft
from burnish.runtime import binding

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_REACH = """def reach(value, path):
    for part in path.split("."):
        value = value[int(part)] if isinstance(value, (list, tuple)) else getattr(value, part)
    return value"""
_CUDA = """import functools
import tempfile
from pathlib import Path

import torch
from numpy import float32, float64, int32, int64, uint32, uint64

from {home} import cuda_cpp

SOURCES = {{
{sources}
}}


def cdiv(size, step):
    return -(-size // step)


@functools.cache
def compiled(device):
    names = {names}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in SOURCES.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        code = cuda_cpp.compile_file(Path(folder, {main}), names, torch.cuda.get_device_capability())
    return [cuda_cpp.Kernel(code, name) for name in names]


{launch}
"""


@dataclass(frozen=True)
class Signature:
    """How the judge builds and calls a kernel for a graph."""

    graph: Graph
    call: Arguments  # with a `Ref` for each tensor, and for each size that is passed
    init: Arguments = ((), {})
    training: bool = True
    dtype: torch.dtype | None = None

    @classmethod
    def of_region(cls, graph: Graph) -> "Signature":
        named = {name: Ref(name) for name in (*graph.inputs, *classes.hidden_sizes(graph))}
        return cls(graph, ((), named) if classes.hidden_sizes(graph) else (tuple(named.values()), {}))


def as_one_region(graph: Graph) -> Layout:
    """The whole graph, which is handed its state among its inputs."""
    inner = replace(graph, inputs=(*graph.inputs, *graph.state), weights={n: n for n in graph.weights}, state={})
    return Layout(graph, (), (Region(inner, {name: name for name in graph.names()}, graph.nodes),))


def plan_of(layout: Layout, chosen: Mapping[str, Candidate], rewrites: tuple[str, ...]) -> Candidate:
    plan = source.plan(layout, chosen, "model-written and generated kernels", rewrites)
    needed = {name: text for candidate in chosen.values() for name, text in candidate.modules.items()}
    return Candidate.model_validate(plan.model_dump() | {"modules": needed | plan.modules})


def carried(draft: Draft, signature: Signature, fitting: Fitting, credit: str) -> Candidate:
    """A region's candidate that calls `draft`, which is among its modules under the comment `credit`."""
    graph, module = signature.graph, f"written_{draft.candidate.digest[:8]}"
    names = {key: name for name, key in {**graph.weights, **graph.state}.items()}
    paths = {names[key]: path for key, path in fitting.paths.items() if key in names}
    if not draft.is_cuda and len(draft.files) > 1:
        raise BurnishError("a package can carry Python of one file only")
    if fitting.kind == "function":
        prepare, call = _as_function(draft, signature, module, paths)
    else:
        prepare, call = _as_module(f"{module}.{draft.entry}", signature, fitting.kind == "class", paths)
    results = [f"{name} = results[{graph.outputs.index(Ref(name))}]" for name in names_in(graph.outputs)]
    outputs = [_conformed(graph, name) for name in names_in(graph.outputs)]
    run = [*call, *results, f"return ({', '.join(outputs)}{',' * (len(outputs) == 1)})"]
    run = [source.assignment((*graph.inputs, *graph.state), "inputs", True), *source.with_sizes(graph, run)]
    code = [source.function("prepare(weights)", prepare), source.function("run(packed, state, inputs)", run)]
    helpers = [inspect.getsource(binding.conform).rstrip(), *[_REACH] * any("reach(" in part for part in code)]
    imports = f"import torch\nfrom torch.utils._pytree import tree_leaves\n\nfrom . import {module}"
    text = "\n\n\n".join([f'"""Calls the kernel in {module}.py."""\n\n{imports}', *helpers, *code]) + "\n"
    given = [*Names.spellings(graph.inputs), *signature.call[1], *map(identifier, names)]
    own = as_python(draft, given, ".") if draft.is_cuda else draft.files[draft.main]
    modules = {"cuda_cpp": inspect.getsource(cuda_cpp)} if draft.is_cuda else {}
    plain = re.sub("coding(?=[:=])", "coding ", ascii(credit)[1:-1])  # or Python would take it to name an encoding
    comment = textwrap.fill(plain, source.LINE_WIDTH, initial_indent="# ", subsequent_indent="# ")
    return Candidate(name=credit, source=text, modules=modules | {module: f"{comment}\n\n{own}"})


def _conformed(graph: Graph, name: str) -> str:
    meta = graph.metas.get(name)
    return name if meta is None or meta.overlaps else f"conform({name}, {meta.strides})"


def _listed(arguments: Arguments, more: Mapping[str, str] | None = None) -> str:
    keywords = {name: source.literal(value) for name, value in arguments[1].items()} | dict(more or {})
    return ", ".join([*map(source.literal, arguments[0]), *(f"{name}={text}" for name, text in keywords.items())])


def _as_function(draft: Draft, signature: Signature, module: str, paths: Mapping[str, str]) -> tuple[list[str], ...]:
    graph = signature.graph
    keys = {name: key for name, key in {**graph.weights, **graph.state}.items() if name in paths}
    more = {identifier(key): name if name in graph.state else f'packed["{name}"]' for name, key in keys.items()}
    more |= Names.spellings(graph.inputs) if draft.is_cuda else {}
    function = f"{module}.{'launch' if draft.is_cuda else draft.entry}"
    return ["return weights"], [f"results = tree_leaves({function}({_listed(signature.call, more)}))"]


def _as_module(entry: str, signature: Signature, is_class: bool, paths: Mapping[str, str]) -> tuple[list[str], ...]:
    """It gets copies of the weights, which its own `prepare` may well change."""
    graph = signature.graph
    if not is_class:
        raise BurnishError("a package can carry a class or a function, and not a module that is already built")
    device = "max(weights.values(), key=torch.Tensor.dim).device"
    if not graph.weights:
        gpu = '"cuda" if torch.cuda.is_available() else ' * ("cuda" in graph.devices)
        device = f'torch.device({gpu}"cpu")'
    prepare = [
        f"device = {device}",
        'with device, torch.random.fork_rng([device] if device.type == "cuda" else []):',
        f"    packed = {entry}({_listed(signature.init)})",
        f"packed.to(device{f', {signature.dtype}' if signature.dtype else ''}).train({signature.training})",
    ]
    places = {name: f"reach(packed, {json.dumps(path)})" for name, path in paths.items()}
    prepare += [f'{places[name]}.detach().copy_(weights["{name}"])' for name in graph.weights if name in places]
    prepare += ['if hasattr(packed, "prepare"):', "    packed.prepare()", "return packed"]
    call = [f"{places[name]}.data = {name}" for name in graph.state]
    call.append(f"results = tree_leaves(packed({_listed(signature.call)}))")
    for name in graph.state:
        call += [f"if {places[name]}.data_ptr() != {name}.data_ptr():", f"    {name}.copy_({places[name]})"]
    return prepare, call


def as_python(draft: Draft, given: Iterable[str], home: str) -> str:
    """CUDA C++ and its launch description, as a module whose `launch` takes the `given` values by keyword.

    `home` is the package that has `cuda_cpp`.
    """
    description = draft.submission().launches
    assert description is not None

    def code(expressions: Iterable[int | str]) -> str:
        return ", ".join(ast.unparse(ast.parse(str(own).strip(), mode="eval")) for own in expressions)

    try:
        body = [f"{name} = {code([expression])}" for name, expression in description.buffers.items()]
        for place, own in enumerate(description.launch):
            parts = f"[{code(own.grid)}], [{code(own.block)}], {code([own.shared_bytes])}, [{code(own.arguments)}]"
            body.append(f"compiled(torch.cuda.current_device())[{place}]({parts})")
        body.append(f"return [{code(description.returns)}]")
        used = {node.id for node in ast.walk(ast.parse("\n".join(body))) if isinstance(node, ast.Name)}
    except SyntaxError as error:
        raise BurnishError(f"The launch description of {draft.main} has a syntax error: {error.msg}.") from error
    parameters = ["*args", *(name for name in dict.fromkeys(given) if name in used), "**others"]
    sources = {name: text for name, text in draft.files.items() if not name.endswith(".toml")}
    return _CUDA.format(
        home=home,
        sources="\n".join(f"    {json.dumps(name)}: {_quoted(text)}," for name, text in sources.items()),
        names=json.dumps([own.kernel for own in description.launch]),
        main=json.dumps(draft.main),
        launch="\n    ".join([f"def launch({', '.join(parameters)}):", *body]),
    )


def _quoted(text: str) -> str:
    return f"r'''{text}'''" if "'''" not in text and text.endswith("\n") and "\0" not in text else repr(text)
