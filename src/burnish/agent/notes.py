"""What Burnish's own kernels taught, for prompts. The figures are from Hopper cards and Triton 3.6."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    kinds: str  # of operators; none suits any
    bottlenecks: str  # likewise
    text: str


ON_GPUS = [
    Note("product", "compute", "Large 16-bit products are at the limit in cuBLAS. Keep the library call, and gain in "
         "what surrounds it, unless the epilogue can shrink the output with a reduction."),
    Note("fp32", "compute", "fp32 products run several times faster on tensor cores if each row is scaled by a power "
         "of two and split into two fp16 halves, with three dots for one. Add the large product to an fp32 sum every "
         "64 terms, since tensor cores truncate. Plain tl.dot uses TF32, which fails the accuracy rule."),
    Note("fp32", "", "A short product whose result then cancels, as in squared distances, needs every bit. Use plain "
         "multiply-adds there, with one side held in registers."),
    Note("product quantised", "memory launches", "With few tokens, make the weight the left operand of the dot and "
         "split K so that every multiprocessor streams weights. For one token use no tl.dot at all."),
    Note("quantised", "", "Repack codes in prepare() so that one field of a word is a whole block of K: unpacking is "
         "then a shift and a mask, with no shuffle. Apply a group's scale after its dot."),
    Note("product", "memory", "A chain of thin products can stay on chip: take a block of rows through every dot, "
         "and store only the last. Siblings that share an input are one product with the weights side by side."),
    Note("convolution", "", "Alignment comes first. A pass that pads and puts channels last, so that every tap is "
         "16-byte aligned, pays for itself. With few channels, fold taps into the channel axis."),
    Note("convolution", "", "Keep stores contiguous: a transposed convolution's phases, stored at stride 2, were nine "
         "times slower than as further output channels. Pooling and norm statistics belong in the epilogue."),
    Note("attention", "", "Stream keys through an online softmax in exp2, and skip tiles that the mask empties. For "
         "few queries, share the keys between programs and merge their partial states."),
    Note("norm reduction", "memory", "Read each row once. Hold it whole in registers while it fits; beyond that, "
         "share it between programs that exchange partial statistics. With few rows, split them to fill the card."),
    Note("norm", "", "W (r x) = r (W x): a norm's scale can move past the next product, and its weight and bias can "
         "be folded into that product's weights in prepare()."),
    Note("activation", "", "Activations decide an epilogue's time. libdevice's Mish took 9.1 ms where a form in exp2 "
         "took 1.65; tanh and erf behave likewise. Mind overflow at large inputs."),
    Note("window", "memory", "Let a thread walk down its columns and keep the rows above in registers. Several steps "
         "of a stencil fit in one pass, at the cost of a wider halo."),
    Note("scan recurrence", "", "Do whatever does not need the state for all steps at once, and keep the state in "
         "registers through the loop. Two loop variables that start as the same value can miscompile."),
    Note("indexing sorting", "", "Fuse a gather into the loads of its reader. If a scatter's places are fixed, sort "
         "them once in prepare() and sum runs, with no atomics. A small top-k needs no sort."),
    Note("indexing", "", "To sum over a graph's edges, give each thread a few columns of one node, so that no lane is "
         "padding, and order the nodes by degree in prepare(), so that a program's threads end together."),
    Note("reduction", "", "In a sum over all pairs of one set, a symmetric or antisymmetric term need be worked out "
         "once: add it to both ends, and pass the far end's sum round the warp with shuffles."),
    Note("", "launches", "Each kernel costs a microsecond or two even in a CUDA graph, so merge small ones, and "
         "recompute a cheap value in every program that needs it. Dependent launch lets weights load early."),
    Note("", "memory", "At the memory floor only fewer bytes help: store no intermediate, keep the contiguous axis "
         "innermost, and make accesses 16 bytes wide."),
    Note("", "compute", "Aim for two or three programs on each multiprocessor, with no spills. Bounding tile indices "
         "with a modulo, in place of a mask, took one kernel from 255 registers to 168."),
    Note("product convolution attention", "compute", "warp_specialize=True hung or failed to compile, and maxnreg and "
         "streaming stores gained nothing. TMA descriptors and persistent programs do pay."),
]  # fmt: skip
ON_CPUS = [
    Note("product", "", "Reorder a chain of products so that the intermediates are small, and merge products that "
         "share an input. Work out in prepare() whatever depends only on the weights."),
    Note("reduction", "", "A sum or mean of a product's outputs can move to its weights or its input."),
    Note("convolution", "", "Channels-last layouts are often faster. A batch norm, a scale or an average pool can "
         "become part of the taps."),
    Note("", "memory", "Each operator makes a pass over memory. Work in place on intermediates, never on inputs, and "
         "take large tensors in chunks that stay in the cache."),
    Note("", "", "Look for algebra that removes work: a slice before a product, a diagonal as a scale, a repeated "
         "call made once."),
]  # fmt: skip


def relevant(kinds: Collection[str], bottleneck: str, on_gpu: bool, most: int = 5) -> list[str]:
    def fit(note: Note) -> float:
        if note.bottlenecks and bottleneck not in note.bottlenecks.split():
            return 0
        return len(set(note.kinds.split()) & set(kinds)) + 0.5 * (not note.kinds)

    return [note.text for note in sorted(filter(fit, ON_GPUS if on_gpu else ON_CPUS), key=fit, reverse=True)[:most]]
