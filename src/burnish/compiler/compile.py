"""The compiler's front door: which nodes it takes, and the candidates that it can make of a region."""

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from burnish.compiler import components, gates, grouping, inlining, layers, storage
from burnish.compiler.emit.module import HostStep, for_amd, print_module
from burnish.compiler.emit.printer import reserved_names
from burnish.compiler.form import Form
from burnish.compiler.ir.stages import Program
from burnish.compiler.loop_bodies import lower_loop
from burnish.compiler.lowering import Lowering, Unsupported
from burnish.compiler.lowering.packings import Geometry, packings, walking_packings
from burnish.compiler.product import as_product
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.scheduling import Menu, Schedule, Scheduler
from burnish.compiler.skeletons.wavefront import Wavefront
from burnish.compiler.streams import Unfit
from burnish.compiler.wavefronts import lower_wavefronts
from burnish.compiler.windows import sliding_axes
from burnish.device.cards import Card
from burnish.graph import expansions, layouts
from burnish.graph.concatenation import cut_for_joining
from burnish.graph.floor import CONTRACTIONS
from burnish.graph.graph import LAYERS, Graph, Names, Node, rename
from burnish.graph.loops import Loop, calls_in, find_loops
from burnish.graph.regions import Layout, Region, cut
from burnish.problem.candidate import Candidate, digest

Step = Node | Program | Recurrence | Wavefront


class Coverage:
    """Says which of a graph's nodes the compiler can take."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.lowering = Lowering(graph, Names(graph.names()), (False, False))
        self.device = "cuda" if any(meta.device == "cuda" for meta in graph.metas.values()) else "cpu"
        self.answers: dict[str, bool] = {}

    def __call__(self, node: Node) -> bool:
        if node.op in LAYERS:
            result = self.graph.metas[node.outputs[0]]
            return not result.varies and layers.fits(self.graph, node) and result.device == self.device
        metas = [self.graph.metas.get(name) for name in (*node.reads, *node.outputs)]
        anonymous = node.renamed({name: str(place) for place, name in enumerate((*node.reads, *node.outputs))})
        key = digest(anonymous, metas, [name in self.lowering.readers for name in node.outputs])
        if key not in self.answers:
            try:
                self.lowering.lower(node)
                self.answers[key] = all(meta is None or meta.device == self.device for meta in metas)
            except Unsupported:
                self.answers[key] = False
        return self.answers[key]

    def layout(self) -> Layout:
        return cut(self.graph, self, self.rolls)

    def rolls(self, loop: Loop) -> bool:
        """A loop that no kernel can hold is cut like any other run of calls."""
        if (key := loop.nodes[0].outputs[0]) not in self.answers:
            self.answers[key] = False
            with contextlib.suppress(Unfit):
                lowering = Lowering(self.graph, Names(self.graph.names()), (False, False))
                self.answers[key] = all(map(self, loop.body)) and bool(
                    lower_loop(self.graph, loop, lowering, set(), [])
                )
        return self.answers[key]


def regions_of(graph: Graph) -> Layout:
    coverage = Coverage(graph)
    looped = calls_in(graph, filter(coverage.rolls, find_loops(graph, graph.nodes)))
    graph = expansions.copied_for_readers(graph, lambda node: id(node) not in looped and coverage(node))
    coverage = Coverage(graph)
    return cut_for_joining(layouts.for_readers(coverage.layout()), coverage, coverage.rolls)


@dataclass(frozen=True)
class Choice:
    """One point of a region's space."""

    form: Form = dataclasses.field(default_factory=Form)
    schedules: tuple[tuple[str, Schedule], ...] = ()

    def changed(self, changes: Mapping[str, Schedule]) -> "Choice":
        return Choice(self.form, tuple((dict(self.schedules) | dict(changes)).items()))


@dataclass(frozen=True)
class Compiled:
    candidate: Candidate
    choice: Choice  # with every schedule spelled out
    menus: Mapping[str, Menu]


class RegionCompiler:
    def __init__(self, graph: Graph, card: Card, tf32: tuple[bool, bool] = (False, False)) -> None:
        self.graph, self.card = _safely_named(graph), card
        self.tf32 = tf32
        self._lowered: dict[Form, tuple[list[Node], list[Step], Names]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A process that is sent the same compiler again still has what it lowered."""
        return _received, (pickle.dumps((self.graph, self.card, self.tf32)),)

    @functools.cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.graph)

    def _loop_in(self, nodes: Sequence[Node]) -> Loop | None:
        return next(filter(self.coverage.rolls, find_loops(self.graph, nodes)), None)

    @functools.cached_property
    def convolution(self) -> Geometry | None:
        lowering = Lowering(self.graph, Names(self.graph.names()), self.tf32)
        for node in self.graph.nodes:
            lowering.lower(node)
        return next(iter(lowering.convolutions), None)

    def starts(self) -> Iterator[Choice]:
        if self.graph.nodes[-1].op in LAYERS:
            yield from map(Choice, [*filter(self._lowers, (Form(), Form(spreads=True)))] or [Form(spreads=True)])
            return
        if self._loop_in(self.graph.nodes):
            yield Choice()
            return
        convolves = any(node.op.startswith("conv") for node in self.graph.nodes) and self.convolution
        forms = [Form(packing=packing) for packing in (packings(convolves, self.tf32[1]) if convolves else [None])]
        if any(isinstance(step, Program) and storage.recomputed(step, Names()) for step in self._lower(forms[0])[1]):
            forms[1:1] = [dataclasses.replace(form, recomputes=True) for form in forms[:2]]
        if convolves:
            walks = (Form(packing=packing, walks=True) for packing in walking_packings(convolves, self.tf32[1]))
            forms += filter(self._walks, walks)
        stages = [stage for step in self._lower(forms[0])[1] if isinstance(step, Program) for stage in step.stages]
        if any(map(sliding_axes, stages)) and not any(map(as_product, stages)):
            forms.append(Form(slides=False))
        if not convolves and any("stream" in key for key in self.compile(Choice(Form(streams=True))).menus):
            attends = any(node.op == "scaled_dot_product_attention" for node in self.graph.nodes)
            forms = [Form(streams=True), *forms * (not attends)]  # the library's never stores its scores either
        yield from map(Choice, forms)
        others = [node for node in self.graph.nodes if not node.is_view and node.op not in CONTRACTIONS]
        if others and any(node.op in CONTRACTIONS for node in self.graph.nodes):
            yield Choice(Form(library=True))

    def _lowers(self, form: Form) -> bool:
        try:
            return bool(self._lower(form))
        except Unsupported:
            return False

    def _walks(self, form: Form) -> bool:
        return any(getattr(schedule, "rolls", False) for _, schedule in self.compile(Choice(form)).choice.schedules)

    def _lower(self, form: Form) -> tuple[list[Node], list[Step], Names]:
        if form in self._lowered:
            return self._lowered[form]
        graph, names = self.graph, Names([*self.graph.names(), *reserved_names()])
        layout = cut(graph, lambda node: not (form.library and node.op in CONTRACTIONS), self.coverage.rolls)
        frozen = {*graph.weights, *(name for node in layout.prepared for name in node.outputs)}
        frozen = set(filter(graph.may_repack, frozen))
        steps: list[Step] = []
        for step in layout.steps:
            if not isinstance(step, Region):
                steps.append(step)
                continue
            lowering = Lowering(graph, names, self.tf32, form.packing, form.walks)
            if step.nodes[-1].op in LAYERS:
                given = layers.Layers.of(step.nodes[-1], lowering), lowering, frozen
                steps += lower_wavefronts(*given, self.card) if form.spreads else layers.lower_layers(*given)
                continue
            if loop := self._loop_in(step.nodes):
                steps += _with_loop(graph, step, loop, lowering, frozen)
                continue
            for node in step.nodes:
                lowering.lower(node)
            outputs = frozenset(lowering.tensors[name] for name in step.outputs)
            weights = frozenset(tensor for name, tensor in lowering.tensors.items() if name in frozen)
            program = Program(tuple(lowering.stages), outputs, weights)
            program = grouping.by_expert(
                components.side_by_side(inlining.simplify(program, names, walks=form.walks), names), names
            )
            program = storage.fitted((gates.apart if form.streams else gates.interleaved)(program, names))
            steps.append((form.recomputes and storage.recomputed(program, names)) or program)
        return self._lowered.setdefault(form, (list(layout.prepared), steps, names))

    def compile(self, choice: Choice) -> Compiled:
        prepared, steps, names = self._lower(choice.form)
        scheduler = Scheduler(self.card, dict(choice.schedules), Names(names.taken), choice.form)
        preparing: list[HostStep] = list(prepared)
        running: list[HostStep] = []
        for step in steps:
            if isinstance(step, Node):
                running.append(step)
                continue
            if isinstance(step, Recurrence):
                running.append(scheduler.loop_kernel(step))
                continue
            if isinstance(step, Wavefront):
                running.append(scheduler.wavefront_kernel(step))
                continue
            once, each_call = scheduler.kernels(step)
            preparing += once
            running += each_call
        chosen = {key: menu.chosen for key, menu in scheduler.menus.items()}
        text = print_module(self.graph, preparing, running, choice.form.overlaps)
        candidate = Candidate(
            name="library call and generated kernels" if choice.form.library else "generated kernels",
            source=for_amd(text) if self.card.gfx else text,
            knobs={key: dataclasses.asdict(schedule) for key, schedule in chosen.items()},
        )
        return Compiled(candidate, Choice(choice.form, tuple(chosen.items())), scheduler.menus)


@functools.lru_cache(16)
def _received(arguments: bytes) -> RegionCompiler:
    return RegionCompiler(*pickle.loads(arguments))


def _with_loop(
    graph: Graph, region: Region, loop: Loop, lowering: Lowering, frozen: set[str]
) -> list[Program | Recurrence]:
    """Of the views, only those that the calls before the loop read are lowered."""
    inside, needed, before = set(map(id, loop.nodes)), set[str](), []
    for node in reversed(region.nodes):
        if id(node) not in inside and (not node.is_view or needed.intersection(node.outputs)):
            needed.update(node.reads)
            before.append(node)
    for node in reversed(before):
        lowering.lower(node)
    also = [lowering.tensors[name] for name in region.outputs if name in lowering.tensors]
    try:
        return lower_loop(graph, loop, lowering, frozen, also)
    except Unfit:
        raise Unsupported("a loop whose steps mix the rows of its state") from None


def _safely_named(graph: Graph) -> Graph:
    """No value may hide a function that kernels call. The result of an in-place call is the tensor that it changed."""
    names = Names([*graph.names(), *reserved_names()])
    changes = {
        name: names.fresh(f"{name}_out") for node in graph.nodes for name in node.outputs if name in reserved_names()
    }
    aliases = {node.outputs[0]: node.writes for node in graph.nodes if node.writes and node.outputs}
    return dataclasses.replace(
        graph,
        nodes=tuple(node.renamed(changes) for node in graph.nodes),
        outputs=rename(graph.outputs, changes | aliases),
        placed=tuple(name for name in graph.placed if name not in changes),
        metas={changes.get(name, name): meta for name, meta in graph.metas.items()},
    )
