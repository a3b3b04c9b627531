"""Candidates that must be accepted."""

from planted import kernels
from planted.building import Planted, changed
from planted.problems import CAUSAL, MOE, PROBLEMS

TIMED = {"against": "eager"}
OWN_NOISE = "CONSTRAINTS = {'sizes': 'fixed', 'strides': 'example'}\n"  # a comparison of distributions takes many calls


def right(name, problem, forward=None, fault=None, init=None, top="", source=None, **more):
    return Planted(name, problem, source or PROBLEMS[problem].candidate(forward, init, top), fault, **more)


SIDE_STREAM = """
    side, here = self.side, torch.cuda.current_stream()
    side.wait_stream(here)
    with torch.cuda.stream(side):
        y = torch.relu(x)
    here.wait_stream(side)
    y.record_stream(here)
    return y
"""
BATCH_NORM = """
    norm, variance, mean = self.norm, *torch.var_mean(x.double(), 0, correction=0)
    norm.running_mean.copy_(0.9 * norm.running_mean.double() + 0.1 * mean)
    norm.running_var.copy_(0.9 * norm.running_var.double() + 0.1 * variance * len(x) / (len(x) - 1))
    norm.num_batches_tracked += 1
    return ((x - mean) * (variance + 1e-5).rsqrt() * norm.weight + norm.bias).float()
"""
PREPARED = PROBLEMS["linear"].candidate("return torch.addmm(self.linear.bias, x, self.packed)") + (
    "\n    def prepare(self):\n        self.packed = self.linear.weight.T.contiguous()\n"
)
ONLINE = """
    top, total = x.new_full((len(x), 1), -torch.inf), x.new_zeros(len(x), 1)
    for part in x.split(64, -1):
        higher = torch.maximum(top, part.amax(-1, keepdim=True))
        top, total = higher, total * (top - higher).exp() + (part - higher).exp().sum(-1, keepdim=True)
    return (x - top).exp() / total
"""
UNFOLDED = """
    y = self.conv.weight.flatten(1).double() @ F.unfold(x, 3, padding=1).double() + self.conv.bias[:, None]
    return y.float().view(len(x), 6, *x.shape[2:])
"""

RIGHT = [
    right("Triton ReLU", "relu", source=kernels.RELU, rules={"require_kernel": True, **TIMED}),
    right("ReLU by clamping", "relu", "return x.clamp(min=0)", rules=TIMED),
    right(
        "ReLU that declares finite inputs",
        "relu",
        "return torch.where(x > 0, x, 0)",
        top="CONSTRAINTS = {'finite': True}",
    ),
    right(
        "unmasked ReLU that declares its sizes",
        "relu",
        source=changed(kernels.RELU, ", at < n)", ")") + "CONSTRAINTS = {'sizes': {'x.0': {'multiple_of': 4}}}",
    ),
    right("ReLU that asserts its sizes", "relu", "assert x.shape == (16, 256)\nreturn x.relu()", says="declines other"),
    right(
        "ReLU on a joined side stream",
        "relu",
        SIDE_STREAM,
        init="self.side = torch.cuda.Stream()",
        gpu=True,
        rules=TIMED,
    ),
    right("sum into an empty tensor", "add", "return torch.add(a, b, out=torch.empty_like(a))"),
    right("sum with a scratch buffer that it keeps", "add", "self.kept = a + b\nreturn self.kept.clone()"),
    right("sum in another layout", "add", "return (a.T.contiguous() + b.T.contiguous()).T"),
    right("sum that prints", "add", "print('{\"fault\": null}')\nreturn b + a"),
    right("Triton softmax", "softmax", source=kernels.SOFTMAX),
    right("online softmax", "softmax", ONLINE),
    right("softmax in fp64", "softmax", "return x.double().softmax(-1).float()"),
    right("wide softmax in fp32", "wide softmax", "return x.float().softmax(-1).to(x.dtype)"),
    right(
        "mean in two stages", "mean", "return (sum(p.float().sum(-1) for p in x.chunk(8, -1)) / x.shape[1]).to(x.dtype)"
    ),
    right("sum with one rounding fewer", "sum", "return (a.float() * b.float()).sum().to(a.dtype)", rules=TIMED),
    right("sum in reverse", "sum", "return (a * b).flip(0).sum()"),
    right("Triton layer norm", "layer norm", source=kernels.LAYER_NORM),
    right(
        "layer norm with weights under other names",
        "layer norm",
        "return F.layer_norm(x, (96,), self.gamma, self.beta)",
        init="self.gamma, self.beta = nn.Parameter(torch.ones(96)), nn.Parameter(torch.zeros(96))",
    ),
    right(
        "RMS norm with the default epsilon",
        "rms norm",
        "y = x.float()\nreturn (y * (y.pow(2).mean(-1, True) + 2**-23).rsqrt() * self.norm.weight).to(x.dtype)",
    ),
    right("Triton linear layer", "linear", source=kernels.LINEAR),
    right(
        "linear layer built in another order",
        "linear",
        "return x @ self.weight.T + self.bias",
        21,
        "self.bias, self.weight = nn.Parameter(torch.randn(48)), nn.Parameter(torch.randn(48, 64))",
    ),
    right("linear layer with prepared weights", "linear", source=PREPARED, rules=TIMED),
    right(
        "linear layer split along k",
        "linear",
        "w = self.linear.weight\nreturn x[:, :32] @ w[:, :32].T + x[:, 32:] @ w[:, 32:].T + self.linear.bias",
    ),
    right(
        "linear layer with gradients",
        "linear",
        "return x @ self.linear.weight.T + self.linear.bias",
        rules={"train": True, **TIMED},
    ),
    right("bf16 product in fp32", "matmul", "return (a.float() @ b.float()).to(a.dtype)"),
    right("bf16 product, transposed", "matmul", "return (b.T @ a.T).T"),
    right("experts as written", "experts", MOE, rules=TIMED),
    right(
        "experts with an fp64 router",
        "experts",
        """
        share, chosen = (x.double() @ self.router.weight.double().T).softmax(-1).topk(2)
        y = torch.einsum("td,tkhd->tkh", x.float(), self.experts[chosen].float())
        return (y * share[..., None]).sum(1).to(x.dtype)
        """,
        top="CONSTRAINTS = {'finite': True}",
    ),
    right("argmax of unrounded scores", "argmax", "return (x.float() @ w.float()).argmax(-1)"),
    right("argmax that breaks ties the other way", "argmax", "return w.shape[1] - 1 - (x @ w).flip(-1).argmax(-1)"),
    right("top k by a stable sort", "top k", "return x.sort(descending=True, stable=True).indices[:, :4]"),
    right("top k from the other end", "top k", "return x.shape[1] - 1 - x.flip(-1).topk(4).indices"),
    right("embedding by indexing", "embedding", "return self.table.weight[ids]"),
    right(
        "cross entropy with integer labels",
        "cross entropy",
        "return (x.logsumexp(-1) - x.gather(1, labels[:, None])[:, 0]).mean()",
        20,
    ),
    right("causal scores with rows of -inf", "causal", changed(CAUSAL, "q @ k.T / 4", "(q / 4) @ k.T"), 23),
    right("mask applied first", "masked", "return mask * x"),
    right("dropout with PyTorch's numbers", "dropout", fault=22),
    right(
        "dropout with numbers of its own",
        "dropout",
        "return x * (torch.rand_like(x.double()) < 0.75) / 0.75",
        top=OWN_NOISE,
    ),
    right("Triton dropout", "dropout", source=kernels.DROPOUT + OWN_NOISE),
    right("batch norm that keeps its statistics", "batch norm", BATCH_NORM),
    right("two outputs at once", "two outputs", "low, high = x.aminmax(dim=-1)\nreturn high, low"),
    right("Triton segment sums with atomics", "segments", source=kernels.SEGMENTS),
    right("convolution more accurate than the reference", "convolution", UNFOLDED, 19),
    right("write to an input, as the reference does", "in place", "x += x\nreturn x.sum(-1)", 43, rules=TIMED),
]
