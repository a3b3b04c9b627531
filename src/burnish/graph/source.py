"""Printing a graph as the Python of a candidate: PyTorch calls, and calls to its regions' own modules."""

import collections
import inspect
import json
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from burnish.graph.concatenation import Joining
from burnish.graph.execute import last_reads
from burnish.graph.graph import Graph, Node, Ref, names_in
from burnish.graph.regions import Layout, Region, cut
from burnish.problem.candidate import Candidate
from burnish.problem.sizes import names_in_code
from burnish.runtime import binding

LINE_WIDTH = 120


def literal(value: Any, name: Callable[[str], str] = str, device: str | None = None) -> str:
    """An argument as Python. The capture's own `device` becomes a variable, so that the code runs on any."""
    if isinstance(value, Ref):
        return name(value.name)
    if isinstance(value, Graph):
        return f"body_{value.digest[:8]}"
    if isinstance(value, (list, tuple)):
        items = ", ".join(literal(item, name, device) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(item, name, device)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return "device" if value.type == device else f"torch.device({str(value)!r})"
    return repr(value)


def call_text(node: Node, name: Callable[[str], str] = str, device: str | None = None) -> str:
    arguments = [literal(arg, name, device) for arg in node.args]
    arguments += [f"{key}={literal(value, name, device)}" for key, value in node.kwargs.items()]
    return f"{node.target.replace('torch.ops.aten.', 'aten.')}({', '.join(arguments)})"


def assignment(names: Sequence[str], text: str, unpacks: bool) -> str:
    if not names:
        return text
    return f"{', '.join(names)} = {text}" if len(names) > 1 or not unpacks else f"({names[0]},) = {text}"


def function(header: str, body: Sequence[str]) -> str:
    return "\n".join([f"def {header}:", *(wrapped(f"    {line}") for line in body)])


def wrapped(line: str) -> str:
    """A long line, broken at the commas within its last brackets."""
    closing = line.rstrip(":")[-1:]
    if len(line) <= LINE_WIDTH or closing not in ")]}" or line.lstrip().startswith(("#", '"')):
        return line
    end, depth = len(line.rstrip(":")) - 1, 0
    commas: list[int] = []
    for start in range(end, -1, -1):
        depth += (line[start] in ")]}") - (line[start] in "([{")
        if depth == 0:
            break
        if depth == 1 and line[start] == ",":
            commas.insert(0, start)
    indent = line[: len(line) - len(line.lstrip())]
    rows = [""]
    for left, right in zip([start, *commas], [*commas, end]):
        item = line[left + 1 : right].strip() + "," * bool(commas)
        if rows[-1] and len(f"{indent}    {rows[-1]} {item}") > LINE_WIDTH:
            rows.append("")
        rows[-1] += " " * bool(rows[-1]) + item * (item != ",")
    return "\n".join([line[: start + 1], *(wrapped(f"{indent}    {row}") for row in rows), indent + line[end:]])


def as_pytorch(graph: Graph, name: str = "PyTorch calls", rewrites: tuple[str, ...] = ()) -> Candidate:
    """The graph with no generated kernels in it."""
    return plan(cut(graph, lambda node: False), {}, name, rewrites)


def through_torch_compile(candidate: Candidate) -> Candidate:
    return candidate.followed_by("run = torch.compile(run, dynamic=False)", "PyTorch calls through torch.compile")


def as_function(graph: Graph) -> Callable[..., Any]:
    """For a graph with no weights. It can be pickled, and traced again."""
    body = ["aten = torch.ops.aten"]
    for node, dead in zip(graph.nodes, last_reads(graph.nodes, names_in(graph.outputs))):
        body += [statement(node, None), *[f"del {', '.join(dead)}"] * bool(dead)]
    body = with_sizes(graph, [*body, f"return {literal(graph.outputs)}"])
    scope: dict[str, Any] = {"math": math, "operator": operator, "torch": torch}
    exec(function(f"forward({', '.join(graph.inputs)})", body), scope)
    return scope["forward"]


def plan(layout: Layout, chosen: Mapping[str, Candidate], name: str, rewrites: tuple[str, ...] = ()) -> Candidate:
    """A candidate for the whole graph. `chosen` gives one for some of its regions, by their graphs' digests."""
    graph = layout.graph
    steps: list[Node | Region] = []
    for step in layout.steps:
        steps += step.nodes if isinstance(step, Region) and step.graph.digest not in chosen else [step]
    steps = _with_copies_joined(steps, graph) if chosen else steps
    used = dict.fromkeys(step.graph.digest for step in steps if isinstance(step, Region))
    modules = {key: f"region_{number}" for number, key in enumerate(used)}
    placed = [name for name in (*graph.inputs, *graph.weights, *graph.state) if name in graph.metas]
    anchor = max(placed, key=lambda name: graph.metas[name].device != "cpu", default=None)
    device = graph.metas[anchor].device if anchor else None

    prepare = [f"{name} = weights[{json.dumps(key)}]" for name, key in graph.weights.items()]
    prepare += [statement(node, device) for node in layout.prepared]
    if any("device=device" in line for line in prepare):
        prepare.insert(0, "device = max(weights.values(), key=lambda weight: weight.dim()).device")
    frozen = [*graph.weights, *(name for node in layout.prepared for name in node.outputs)]
    regions: list[str] = []
    prepare.append("packed = {}")
    run: list[str] = []
    temporary = {name for step in steps for name in step.outputs}
    joining = Joining(graph, layout.joined)
    for step, dead in zip(steps, last_reads(steps, names_in(graph.outputs))):  # type: ignore[arg-type]
        run += joining.before(step)
        if isinstance(step, Region):
            module, own = modules[step.graph.digest], f'packed["step_{len(regions)}"]'
            weights = ", ".join(f'"{name}": {_conformed(step, name)}' for name in step.graph.weights)
            prepare.append(f"{own} = {module}.prepare({{{weights}}})")
            regions.append(own)
            run += _region_call(step, module, own, joining.pieces_of(step))
        elif not joining.wholes.intersection(step.outputs):
            run.append(statement(step, device))
        run += joining.after(step)
        if step is not steps[-1] and (freed := [name for name in dead if name in temporary]):
            run.append(f"del {', '.join(freed)}")
    run.append(f"return {literal(graph.outputs)}")

    read = {*names_in(graph.outputs), *(name for step in steps if isinstance(step, Node) for name in step.reads)}
    needs_device = any("device=device" in line for line in run)
    packed = [name for name in frozen if name in read or (needs_device and name == anchor)]
    opening = [assignment(graph.inputs, "inputs", True)] if graph.inputs else []
    opening += [f"{name} = state[{json.dumps(key)}]" for name, key in graph.state.items()]
    opening += [f'{name} = packed["{name}"]' for name in packed]
    opening += [f"device = {anchor}.device"] if needs_device else []
    definitions = [
        *([inspect.getsource(binding.conform).rstrip()] if modules else []),
        *_subgraphs(graph, device),
        function("prepare(weights)", [*prepare, *(f'packed["{name}"] = {name}' for name in packed), "return packed"]),
        function("run(packed, state, inputs)", opening + with_sizes(graph, run)),
    ]
    text = "\n\n\n".join(definitions)
    imports = [f"import {module}" for module in ("math", "operator") if f"= {module}." in text] + ["import torch"]
    imports += ["", f"from . import {', '.join(modules.values())}"] if modules else []
    header = '"""The whole model: `prepare` runs once on the weights, and `run` on each call."""'
    files = {module: chosen[key].source for key, module in modules.items()}
    atomic = ["ATOMIC = True  # some sums have no fixed order"] * any(chosen[key].adds_atomically for key in modules)
    source = "\n".join([header, "", *imports, "", "aten = torch.ops.aten", *atomic, "", "", text, ""])
    knobs = {module: chosen[key].knobs for key, module in modules.items()}
    return Candidate(name=name, source=source, modules=files, knobs=knobs, rewrites=rewrites)


def _with_copies_joined(steps: list[Node | Region], graph: Graph) -> list[Node | Region]:
    """The writes that end a graph, such as one to each layer's counter, as one launch for each dtype."""
    fresh = {name for node in graph.nodes if not (node.is_view or node.writes) for name in node.outputs}
    steps, pairs = list(steps), collections.defaultdict[torch.dtype, list[Node]](list)
    while steps and isinstance(last := steps[-1], Node) and last.op == "copy_" and not last.outputs:
        target, value = last.args[:2]
        if not (isinstance(value, Ref) and value.name in fresh and target.name in graph.metas):
            break
        pairs[graph.metas[target.name].dtype].insert(0, last)
        steps.pop()
    for own in pairs.values():
        targets, values = ([node.args[place] for node in own] for place in (0, 1))
        steps += [Node((), "torch.ops.aten._foreach_copy_.default", (targets, values))] if len(own) > 1 else own
    return steps


def with_sizes(graph: Graph, lines: Sequence[str]) -> list[str]:
    """The lines, after those that find the sizes that they use. What no input shows comes with the state."""
    shown = {name: f"{graph.inputs[place]}.shape[{dim}]" for name, (place, dim) in graph.size_places.items()}
    used = [name for name in names_in_code("\n".join(lines)) if name in graph.example_sizes]
    return [*(f"{name} = {shown.get(name, f'state[{json.dumps(name)}]')}" for name in used), *lines]


def statement(node: Node, device: str | None) -> str:
    return assignment(node.outputs, call_text(node, device=device), node.unpacks)


def _conformed(region: Region, name: str) -> str:
    return f"conform({region.outer[name]}, {region.graph.metas[name].strides})"


def _region_call(region: Region, module: str, packed: str, pieces: Container[str]) -> list[str]:
    graph = region.graph
    where = next((node.module for node in region.nodes if node.module), "")
    lines = [f"# {region.label}" + (f", in {where!a}" if where else "")]
    inputs = {name: _conformed(region, name) for name in graph.inputs}
    for name in sorted(graph.written):
        lines.append(f"_{name} = {inputs[name]}")
        inputs[name] = f"_{name}"
    state = [f'"{own.name}": {own.name}' for own in graph.sizes if own.name not in graph.size_places]
    state += [f'"{name}": _{outer}' for name, outer in zip(names_in(graph.outputs), region.outputs) if outer in pieces]
    call = f"{module}.run({packed}, {{{', '.join(state)}}}, [{', '.join(inputs.values())}])"
    lines.append(assignment(region.outputs, call, True))
    for name in sorted(graph.written):
        lines += [f"if {inputs[name]} is not {region.outer[name]}:", f"    {region.outer[name]}.copy_({inputs[name]})"]
    return lines


def _subgraphs(graph: Graph, device: str | None) -> list[str]:
    """The bodies of conditionals and loops, innermost first."""

    def within(argument: Any) -> list[Graph]:
        if isinstance(argument, tuple):
            return [inner for item in argument for inner in within(item)]
        return [argument] if isinstance(argument, Graph) else []

    definitions = []
    for inner in within(tuple(node.args for node in graph.nodes)):
        body = [*(statement(node, None) for node in inner.nodes), f"return {literal(inner.outputs)}"]
        definitions += [*_subgraphs(inner, device), function(f"{literal(inner)}({', '.join(inner.inputs)})", body)]
    return definitions
