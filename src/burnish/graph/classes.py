"""Printing a graph as a problem file, and a candidate as a file that defines `ModelNew`."""

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence

from burnish.graph import source
from burnish.graph.graph import Graph
from burnish.problem.candidate import Candidate
from burnish.problem.problem import Domain
from burnish.problem.tensors import Meta

_FIXED = 'CONSTRAINTS = {"sizes": "fixed", "strides": "example"}'


def hidden_sizes(graph: Graph) -> list[str]:
    """Those that vary, and that no input shows. They are passed by keyword."""
    return [own.name for own in graph.sizes if own.name not in graph.size_places]


def problem_file(graph: Graph, domains: Mapping[str, Domain]) -> str:
    """With random values of the right shapes and layouts."""
    fixed = graph.at()
    values = {name: _random(fixed.metas[name], domains.get(name)) for name in (*graph.inputs, *graph.weights)}
    inputs = {name: values[name] for name in graph.inputs} | {n: graph.example_sizes[n] for n in hidden_sizes(graph)}
    body = [f"{name} = {value}" for name, value in inputs.items()]
    named = "{" + ", ".join(f'"{name}": {name}' for name in inputs) + "}"
    body.append(f"return {named}" if hidden_sizes(graph) else f"return [{', '.join(inputs)}]")
    ranges = "".join(f"# {own.low} <= {own.name} <= {own.high}\n" for own in graph.sizes)
    return f"{_module(graph, 'Model', values)}\n\n\n{ranges}{source.function('get_inputs()', body)}\n"


def as_model_new(graph: Graph) -> str:
    """The graph's own PyTorch calls."""
    return f"{_module(graph, 'ModelNew', _empty(graph))}\n\n\n{_FIXED}\n"


def _module(graph: Graph, name: str, values: Mapping[str, str]) -> str:
    metas, hidden = graph.metas, hidden_sizes(graph)
    device = next(metas[own].device for own in (*graph.inputs, *graph.weights))
    calls = [
        source.statement(node, device) + "".join(f"  # {metas[own]}" for own in node.outputs[:1] if own in metas)
        for node in graph.nodes
    ]
    body = [f"{own} = self.{own}" for own in (*graph.weights, *graph.state)]
    body += [f"device = {(*graph.inputs, *graph.weights)[0]}.device"] * any("device=device" in line for line in calls)
    sized = source.with_sizes(graph, [*calls, f"return {source.literal(graph.outputs)}"])
    body += [line for line in sized if line.partition(" ")[0] not in hidden]
    forward = source.function(f"forward({', '.join(['self', *graph.inputs, *hidden])})", body)
    imports = [f"import {module}" for module in ("math", "operator") if f"= {module}." in forward] + ["import torch"]
    return "\n".join([*imports, "", "aten = torch.ops.aten", "", "", _class(name, graph, values, "", [forward])])


def presented(candidate: Candidate, graph: Graph, arguments: str | None = None) -> str:
    """A candidate for `graph`, in one file. `arguments` are those of the constructor, if it has any.

    Where they are given, the graph is a whole model's, whose inputs may be nested or passed by keyword.
    """
    weights = ", ".join(f'"{key}": {_laid_out(name, graph.metas[name])}' for name, key in graph.weights.items())
    state = [f'"{key}": self.{name}' for name, key in graph.state.items()]
    state += [f'"{name}": {name}' for name in hidden_sizes(graph)]
    if arguments is None:
        parameters, body = [*graph.inputs, *hidden_sizes(graph)], [f"inputs = [{', '.join(graph.inputs)}]"]
    else:
        leaves = "torch.utils._pytree.tree_leaves((args, kwargs))"
        parameters, body = ["*args", "**kwargs"], [f"inputs = [leaf for leaf in {leaves} if torch.is_tensor(leaf)]"]
    body.append(f"return run(self.packed, {{{', '.join(state)}}}, inputs)")
    methods = [
        source.function("prepare(self)", [f"self.packed = prepare({{{weights}}})"]),
        source.function(f"forward({', '.join(['self', *parameters])})", body),
    ]
    module = _class("ModelNew", graph, _empty(graph), arguments or "", methods)
    return f"{_flattened(candidate).rstrip()}\n\n\n{module}\n\n\n{_FIXED}\n"


def _class(name: str, graph: Graph, values: Mapping[str, str], arguments: str, methods: Sequence[str]) -> str:
    body = ["super().__init__()"]
    body += [f"self.{own} = torch.nn.Parameter({values[own]}, requires_grad=False)" for own in graph.weights]
    body += [f'self.register_buffer("{own}", {values[own]})' for own in graph.state]
    init = source.function(f"__init__({', '.join(filter(None, ['self', arguments]))})", body)
    return f"class {name}(torch.nn.Module):\n" + textwrap.indent("\n\n".join([init, *methods]), "    ")


def _is_dense(meta: Meta) -> bool:
    dense = Meta.dense(meta.shape, meta.dtype).strides
    return all(size == 1 or have == want for size, have, want in zip(meta.shape, meta.strides, dense))


def _empty(graph: Graph) -> dict[str, str]:
    metas = {name: graph.at().metas[name] for name in (*graph.weights, *graph.state)}
    return {name: f"torch.empty({meta.shape}, dtype={meta.dtype})" for name, meta in metas.items()}


def _laid_out(name: str, meta: Meta) -> str:
    own = f"self.{name}"
    return own if _is_dense(meta) else f"{own}.new_empty_strided({meta.shape}, {meta.strides}).copy_({own})"


def _random(meta: Meta, domain: Domain | None) -> str:
    if not meta.dtype.is_floating_point and not meta.dtype.is_complex:
        values = f"torch.{'ones' if 'bool' in str(meta.dtype) else 'zeros'}({meta.shape}, dtype={meta.dtype})"
    else:
        values = f"torch.{'rand' if domain in ('positive', 'unit') else 'randn'}({meta.shape})"
        values += f".to({meta.dtype})" * (str(meta.dtype) != "torch.float32")
    strided = f"torch.empty_strided({meta.shape}, {meta.strides}, dtype={meta.dtype}).copy_({values})"
    return values if _is_dense(meta) or meta.overlaps else strided


def _flattened(plan: Candidate) -> str:
    """Its modules and itself as one. What they define alike stands once, and what they define apart is renamed."""
    if not plan.modules:
        return plan.source
    imports: dict[str, None] = {}
    defined: dict[str, str] = {}
    parts: list[str] = []
    called = re.sub(rf"\b({'|'.join(plan.modules)})\.(prepare|run)\(", r"\1_\2(", plan.source)
    for module, text in (plan.modules | {"": called}).items():
        clashing = {name for name, code in _statements(text) if name and defined.get(name, code) != code}
        for name in clashing | ({"prepare", "run"} if module else set()):
            text = re.sub(rf"(?<![\w.]){name}\b", f"{module or 'plan'}_{name}", text)
        for name, code in _statements(text):
            if code.startswith(("import ", "from ")):
                imports.update(dict.fromkeys([code] * (not code.startswith("from . "))))
            elif code.startswith('"""'):
                parts.append(textwrap.indent(code.strip('"\n'), "# "))
            elif name != "REPLAY" and defined.get(name) != code:
                defined[name] = code
                parts.append(code)
    return "\n\n\n".join(["\n".join(imports), *parts])


def _statements(text: str) -> list[tuple[str, str]]:
    """Those at the top level, each with the name that it defines, if any."""
    lines, found = text.splitlines(), []
    for node in ast.parse(text).body:
        start = min(own.lineno for own in (node, *getattr(node, "decorator_list", ())))
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")
        found.append((name, "\n".join(lines[start - 1 : node.end_lineno])))
    return found
