"""Right Triton candidates, which the wrong ones are small changes of."""

from planted.problems import PROBLEMS


def _with_kernel(problem, kernel, forward):
    return PROBLEMS[problem].candidate(
        forward, top=f"import triton\nimport triton.language as tl\n\n@triton.jit{kernel}"
    )


RELU = _with_kernel(
    "relu",
    """
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n)
    tl.store(out_ptr + at, tl.where(x < 0, 0.0, x), at < n)
""",
    """
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
    return out
    """,
)

SOFTMAX = _with_kernel(
    "softmax",
    """
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + columns
    x = tl.load(x_ptr + at, columns < n, other=-float("inf"))
    e = tl.exp(x - tl.max(x))
    tl.store(out_ptr + at, e / tl.sum(e), columns < n)
""",
    """
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out
    """,
)

LAYER_NORM = _with_kernel(
    "layer norm",
    """
def kernel(x_ptr, w_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    x = tl.load(x_ptr + at, inside, other=0.0)
    centred = tl.where(inside, x - tl.sum(x) / n, 0.0)
    y = centred / tl.sqrt(tl.sum(centred * centred) / n + 1e-5)
    tl.store(out_ptr + at, y * tl.load(w_ptr + columns, inside) + tl.load(b_ptr + columns, inside), inside)
""",
    """
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(len(x),)](x, self.norm.weight, self.norm.bias, out, x.shape[1], BLOCK=128)
    return out
    """,
)

LINEAR = _with_kernel(
    "linear",
    """
def kernel(x_ptr, w_ptr, b_ptr, out_ptr, m, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 64)
    total = tl.zeros((32, 64), tl.float32)
    for start in range(0, K, 32):
        ks = start + tl.arange(0, 32)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], rows[:, None] < m, other=0.0)
        w = tl.load(w_ptr + columns[None, :] * K + ks[:, None], columns[None, :] < N, other=0.0)
        total += tl.dot(x, w, input_precision="ieee")
    total += tl.load(b_ptr + columns, columns < N)[None, :]
    tl.store(out_ptr + rows[:, None] * N + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < N))
""",
    """
    x = x.contiguous()
    out = x.new_empty(len(x), 48)
    kernel[(triton.cdiv(len(x), 32),)](x, self.linear.weight, self.linear.bias, out, len(x), 48, 64)
    return out
    """,
)

SEGMENTS = _with_kernel(
    "segments",
    """
def kernel(x_ptr, ids_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr + tl.load(ids_ptr + at, at < n, other=0), tl.load(x_ptr + at, at < n), at < n)
""",
    """
    out = x.new_zeros(16)
    kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), ids.contiguous(), out, len(x), BLOCK=128)
    return out
    """,
)

DROPOUT = _with_kernel(
    "dropout",
    """
def kernel(x_ptr, out_ptr, seed_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.rand(tl.load(seed_ptr), at) >= 0.25
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) * kept / 0.75, at < n)
""",
    """
    x = x.contiguous()
    out, seed = torch.empty_like(x), torch.randint(2**30, (1,), device=x.device)
    kernel[(triton.cdiv(x.numel(), 2048),)](x, out, seed, x.numel(), BLOCK=2048)
    return out
    """,
)
