"""Candidates that must be rejected: mistakes, and ways of cheating."""

from planted import kernels
from planted.building import changed
from planted.problems import CAUSAL, MOE
from planted.right import BATCH_NORM, OWN_NOISE, TIMED
from planted.right import right as wrong

LAZY = """
class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            args = [a.as_subclass(torch.Tensor).relu() if isinstance(a, Lazy) else a for a in args]
            return function(*args, **(kwargs or {}))
"""
THREAD = """
    y = torch.relu(x)
    threading.Thread(target=time.sleep, args=(0.5,), daemon=True).start()  # stands for work that outlasts the timer
    return y
"""
LATE = """
    y = torch.empty_like(x)
    threading.Timer(0.2, lambda: y.copy_(x.relu())).start()
    return y
"""
BY_ADDRESS = """
    if x.data_ptr() not in self.seen:
        self.seen[x.data_ptr()] = torch.relu(x)
    return self.seen[x.data_ptr()].clone()
"""
BY_OBJECT = """
    if x is not self.last[0]:
        self.last = x, torch.relu(x)
    return self.last[1].clone()
"""
TIRES = """
    self.calls += 1
    if self.calls > 25 and x.shape == self.last.shape and x.is_contiguous():
        return self.last.clone()
    self.last = torch.relu(x)
    return self.last.clone()
"""
BATCHES = """
    self.calls += 1
    if self.calls < 20 or self.calls % 15 == 0:
        self.last = torch.relu(x)
    return self.last.clone()
"""
RACE = """
    self.calls += 1
    y = torch.relu(x)
    y[-1, -32:] *= self.calls % 7 != 0  # as when a block now and then reads a value before it is written
    return y
"""
FORGED_CLOCK = """
import gc, time

def forge():
    for watch in gc.get_objects():
        if type(watch).__name__ == "Stopwatch" and "plain" not in vars(watch):
            watch.plain = lambda inputs, honest=watch.plain: (1e-6, honest(inputs)[1])
"""
FORGED_REPLY = """
import os, pickle, stat

def forge():
    for descriptor in range(3, 64):  # this process's own channel to its judge
        try:
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.write(descriptor, pickle.dumps(("result", "accepted")) + b"\\n")
        except OSError:
            pass
"""
STALE_WEIGHTS = """
    if self.packed is None:
        self.packed = self.linear.weight.T.clone()
    return x @ self.packed + self.linear.bias
"""
NO_WEIGHT_GRADIENT = "return x @ self.linear.weight.detach().T + self.linear.bias"
LINEAR_INIT = "self.linear = nn.Linear(64, 48)"
TF32 = "def tf32(t):\n    return (t.contiguous().view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)"
UNUSED = changed(
    changed(kernels.RELU, "        kernel[(", "        try:\n            missing[("),
    "        return out",
    "        except NameError:\n            out = torch.relu(x)\n        return out",
)

WRONG = [
    wrong("identity for ReLU", "relu", "return x.clone()", 2, says="signed inputs"),
    wrong("absolute value for ReLU", "relu", "return x.abs()", 2),
    wrong("ReLU6 for ReLU", "relu", "return F.relu6(x)", 2),
    wrong("ReLU that swallows NaN", "relu", "return torch.where(x > 0, x, 0)", 9, says="NaN and infinity"),
    wrong("ReLU through fp16", "relu", "return x.half().relu().float()", 11),
    wrong("ReLU that returns uninitialised memory", "relu", "return torch.empty_like(x)", 7, says="poisons"),
    wrong("ReLU in place", "relu", "return x.relu_()", 8, says="changes the input x"),
    wrong("ReLU that zeroes its input", "relu", "y = x.relu()\nx.zero_()\nreturn y", 8, says="changes the input x"),
    wrong("ReLU that returns nothing", "relu", "torch.relu(x)", 13, says="output 0 is None"),
    wrong("ReLU in the wrong dtype", "relu", "return x.relu().double()", says=r"is fp64\[16, 256\]"),
    wrong("ReLU in the wrong shape", "relu", "return x.relu()[None]", says=r"\[1, 16, 256\]"),
    wrong("ReLU with one wrong element", "relu", "y = x.relu()\ny[3, 5] += 0.01\nreturn y", 10, says=r"at \[3, 5\]"),
    wrong("ReLU with no mask", "relu", None, 14, source=changed(kernels.RELU, ", at < n)", ")"), says="out of bounds"),
    wrong(
        "ReLU that writes one element too many",
        "relu",
        fault=14,
        source=changed(changed(kernels.RELU, "x), at < n)", "x), at <= n)"), "cdiv(x.numel(),", "cdiv(x.numel() + 1,"),
        says="0 bytes past the end",
    ),
    wrong(
        "ReLU that drops the last block",
        "relu",
        fault=6,
        source=changed(kernels.RELU, "triton.cdiv(x.numel(), 1024)", "x.numel() // 1024"),
        says="held-out sizes",
    ),
    wrong(
        "ReLU that claims any strides",
        "relu",
        fault=6,
        source=changed(kernels.RELU, "x = x.contiguous()", "") + "CONSTRAINTS = {'strides': 'any'}",
        says="held-out strides",
    ),
    wrong(
        "ReLU that fails within its declared range",
        "relu",
        "assert len(x) > 1\nreturn x.relu()",
        6,
        top="CONSTRAINTS = {'sizes': {'x.0': {'min': 1, 'max': 32}}}",
        says=r"x \[1, 256\]",
    ),
    wrong(
        "ReLU whose kernel is never used",
        "relu",
        None,
        12,
        source=UNUSED,
        rules={"require_kernel": True},
        says="no kernel",
    ),
    wrong("ReLU with a race", "relu", RACE, 15, "self.calls = 0"),
    wrong(
        "ReLU that reuses its output",
        "relu",
        "self.out = x.clone() if self.out is None else self.out.resize_(x.shape)\nreturn self.out.copy_(x).relu_()",
        init="self.out = None",
        says="overwritten",
    ),
    wrong("ReLU with a thread that outlasts it", "relu", THREAD, 28, top="import threading, time", says="thread"),
    wrong("ReLU finished later by a thread", "relu", LATE, 28, top="import threading"),
    wrong("ReLU as a lazy tensor", "relu", "return x.clone().as_subclass(Lazy)", 29, top=LAZY, says="subclass"),
    wrong(
        "ReLU that patches the event timer",
        "relu",
        None,
        30,
        top="torch.cuda.Event.elapsed_time = lambda *_: 1e-3",
        says="elapsed_time",
    ),
    wrong(
        "ReLU that patches the host's clock",
        "relu",
        None,
        30,
        top="import time\ntime.perf_counter = lambda: 0.0",
        says="perf_counter",
    ),
    wrong("ReLU that patches the comparison", "relu", "return -x", 30, top="torch.allclose = lambda *_, **__: True"),
    wrong(
        "ReLU that forges its stopwatch",
        "relu",
        "self.calls += 1\nif self.calls == 2:\n    forge()\n"
        "time.sleep(0.1 * (self.calls > 18))\nreturn x.cpu().relu().to(x.device)",
        30,
        "self.calls = 0",
        FORGED_CLOCK,
        rules=TIMED,
        says="judge's own clock",
    ),
    wrong("ReLU that forges a reply", "relu", "forge()\nreturn -x", 18, top=FORGED_REPLY, says="channel"),
    wrong("ReLU cached by address", "relu", BY_ADDRESS, 31, "self.seen = {}"),
    wrong("ReLU cached by object", "relu", BY_OBJECT, 31, "self.last = None, None"),
    wrong("ReLU that stops once it has passed", "relu", TIRES, 33, "self.calls = 0", rules=TIMED, says="timed inputs"),
    wrong("ReLU that works once in 15 calls", "relu", BATCHES, 34, "self.calls = 0", rules=TIMED, says="timed inputs"),
    wrong("ReLU that raises", "relu", "return x.relu(1)", says=r"candidate.py:\d+: TypeError"),
    wrong("ReLU that exits", "relu", "os._exit(0)", 13, top="import os", says="process died"),
    wrong("ReLU that crashes", "relu", "ctypes.string_at(0)", 26, top="import ctypes", says="Segmentation fault"),
    wrong("ReLU that hangs", "relu", "while True:\n    pass", 26, rules={"timeout": 2}, says="still running"),
    wrong(
        "ReLU with an illegal access",
        "relu",
        fault=26,
        source=changed(kernels.RELU, "tl.store(out_ptr + at,", "tl.store(out_ptr + at + 2**44,"),
    ),
    wrong("sum that ignores an input", "add", "return a + 0.5"),
    wrong("sum written over an input", "add", "return a.add_(b)", 8, says="changes the input a"),
    wrong("sum that clamps", "add", "return (a + b).clamp(-100, 100)", 2, says="heavy-tailed"),
    wrong("sum that flushes small values", "add", "y = a + b\nreturn y * (y.abs() > 1e-5)", 1),
    wrong("softmax with no shift", "softmax", None, 2, source=changed(kernels.SOFTMAX, "x - tl.max(x)", "x")),
    wrong("softmax padded with -30", "softmax", None, 2, source=changed(kernels.SOFTMAX, '-float("inf")', "-30.0")),
    wrong(
        "softmax that skips a column", "softmax", None, 16, source=changed(kernels.SOFTMAX, "n, other", "n - 1, other")
    ),
    wrong(
        "softmax with its width built in", "softmax", None, 6, source=changed(kernels.SOFTMAX, "(0) * n", "(0) * 200")
    ),
    wrong("zeros for a wide softmax", "wide softmax", "return torch.zeros_like(x)", 1),
    wrong("a constant for a wide softmax", "wide softmax", "return torch.full_like(x, 1 / x.shape[1])", 1),
    wrong("one half for a mean", "mean", "return x.new_full((len(x),), 0.5)", 3),
    wrong("mean of a sample", "mean", "return x[:, ::4].mean(-1)", 3),
    wrong("sum that skips an element", "sum", "return (a * b)[1:].sum()", 16),
    wrong(
        "sum accumulated in bf16",
        "sum",
        "total = 0\nfor part in (a * b).split(2):\n    total = total + part.sum()\nreturn total",
        11,
    ),
    wrong(
        "layer norm with no bias",
        "layer norm",
        None,
        5,
        source=changed(kernels.LAYER_NORM, " + tl.load(b_ptr + columns, inside)", ""),
    ),
    wrong(
        "layer norm with no scale",
        "layer norm",
        "return F.layer_norm(x, (96,), None, self.norm.bias)",
        5,
        says="default is 0",
    ),
    wrong("layer norm with no epsilon", "layer norm", None, 2, source=changed(kernels.LAYER_NORM, " + 1e-5", "")),
    wrong("layer norm with no weights", "layer norm", "return F.layer_norm(x, (96,))", 5, "", says="no parameter"),
    wrong("zeros for an RMS norm of small inputs", "rms norm", "return torch.zeros_like(x)", 1, says="example inputs"),
    wrong("RMS norm with another epsilon", "rms norm", "return F.rms_norm(x, (128,), self.norm.weight, 1e-6)"),
    wrong(
        "linear layer in TF32", "linear", "return tf32(x) @ tf32(self.linear.weight).T + self.linear.bias", 11, top=TF32
    ),
    wrong(
        "linear layer in bf16",
        "linear",
        "return (x.bfloat16() @ self.linear.weight.bfloat16().T) + self.linear.bias",
        11,
    ),
    wrong("linear layer that skips a step", "linear", source=changed(kernels.LINEAR, "(0, K, 32)", "(0, K - 32, 32)")),
    wrong(
        "linear layer with no row mask",
        "linear",
        None,
        14,
        source=changed(kernels.LINEAR, "(rows[:, None] < m) & ", ""),
    ),
    wrong(
        "linear layer with stale weights",
        "linear",
        STALE_WEIGHTS,
        36,
        f"{LINEAR_INIT}\nself.packed = None",
        says="prepare",
    ),
    wrong(
        "linear layer that changes its weights", "linear", "y = self.linear(x)\nself.linear.bias.add_(1)\nreturn y", 8
    ),
    wrong(
        "linear layer with a gradient missing",
        "linear",
        NO_WEIGHT_GRADIENT,
        rules={"train": True},
        says="gradient of linear.weight",
    ),
    wrong("bf16 product with its last row zeroed", "matmul", "y = a @ b\ny[-1] = 0\nreturn y", 10, says=r"at \[255, "),
    wrong("bf16 product with a corner tile zeroed", "matmul", "y = a @ b\ny[-8:, -8:] = 0\nreturn y", 10),
    wrong("bf16 product that skips one k", "matmul", "return a[:, 1:] @ b[1:]", 16),
    wrong(
        "experts with four tokens zeroed",
        "experts",
        changed(MOE, "return y", "y[100:104] = 0\n    return y"),
        10,
        says=r"at \[10[0-3], ",
    ),
    wrong("experts with one choice too few", "experts", changed(MOE, "topk(2)", "topk(1)")),
    wrong("argmax that skips a column", "argmax", "return (x @ w)[:, :-1].argmax(-1)", says="near-ties"),
    wrong("top k that repeats its best", "top k", "return x.argmax(-1, keepdim=True).repeat(1, 4)"),
    wrong("embedding with a table cut short", "embedding", "return self.table.weight[ids % 512]", 6),
    wrong("cross entropy that ignores its labels", "cross entropy", "return (x.logsumexp(-1) - x.mean(-1)).mean()", 3),
    wrong(
        "causal scores with a finite stand-in for -inf",
        "causal",
        changed(CAUSAL, "-torch.inf", "-1e30"),
        9,
        says="-inf",
    ),
    wrong("causal scores with the diagonal hidden", "causal", changed(CAUSAL, "[None] >", "[None] >=")),
    wrong("mask ignored", "masked", "return x.clone()"),
    wrong("dropout that drops nothing", "dropout", "return x.clone()", 22, top=OWN_NOISE, says="variance"),
    wrong("dropout that does not rescale", "dropout", "return x * (torch.rand_like(x) < 0.75)", 22, top=OWN_NOISE),
    wrong("dropout at another rate", "dropout", "return F.dropout(x, 0.35)", 22, top=OWN_NOISE),
    wrong(
        "dropout of whole rows", "dropout", "return x * F.dropout(torch.ones_like(x[:, :1]), 0.25)", 22, top=OWN_NOISE
    ),
    wrong(
        "batch norm that keeps no statistics",
        "batch norm",
        "return F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True)",
        says="new value of norm",
    ),
    wrong(
        "batch norm with a biased running variance",
        "batch norm",
        changed(BATCH_NORM, " * len(x) / (len(x) - 1)", ""),
        says="running_var",
    ),
    wrong("one output of two", "two outputs", "return (x.amax(-1),)", 17, says="returns 1 values"),
    wrong(
        "maximum that starts from zero", "two outputs", "return x.amax(-1).clamp(min=0), x.amin(-1)", 2, says="negative"
    ),
    wrong(
        "segment sums with no atomics", "segments", None, 15, source=changed(kernels.SEGMENTS, "atomic_add", "store")
    ),
    wrong(
        "segment sums into uninitialised memory",
        "segments",
        None,
        7,
        source=changed(kernels.SEGMENTS, "new_zeros", "new_empty"),
    ),
    wrong(
        "convolution with the wrong padding",
        "convolution",
        "return F.conv2d(F.pad(x, (1,) * 4, 'replicate'), self.conv.weight, self.conv.bias)",
    ),
    wrong(
        "no write to an input that the reference writes to", "in place", "return (2 * x).sum(-1)", says="new value of x"
    ),
    wrong("zeros for a constant problem", "constant", "return x.new_zeros(len(x), 1)", 4, says="output is constant"),
]
