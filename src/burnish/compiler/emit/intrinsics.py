"""Device functions for generated kernels. A kernel's file gets a copy of those that it calls.

The compiler reads this file as text, so it needs no Triton. Whatever the interpreter lacks has its twin here.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PORTABLE = INTERPRETED  # whether to do without PTX
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def max_along(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    """Unlike tl.max, this gives NaN if there is one."""
    if INTERPRETED:
        nans = tl.sum(tl.where(x != x, x, 0), axis, keep_dims=keep_dims)
        return tl.max(x, axis, keep_dims=keep_dims) + nans
    else:
        return tl.reduce(x, axis, maximum, keep_dims=keep_dims)


@triton.jit
def min_along(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    """Unlike tl.min, this gives NaN if there is one."""
    if INTERPRETED:
        return -max_along(-x, axis, keep_dims)
    else:
        return tl.reduce(x, axis, minimum, keep_dims=keep_dims)


@triton.jit
def prod_along(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    return tl.reduce(x, axis, multiply, keep_dims=keep_dims)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction, within one rounding, for 1 <= x."""
    if PORTABLE:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def exp_of_difference(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(x - peak) for x <= peak. The subtraction must not fuse with a product that made x, or peak - peak != 0."""
    if PORTABLE:
        difference = x - peak
    else:
        difference = tl.inline_asm_elementwise("sub.rn.f32 $0, $1, $2;", "=f,f,f", [x, peak], tl.float32, True, 1)
    return tl.exp2(difference * LOG2E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1 + tl.exp2(x * -LOG2E))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """A polynomial near zero, where 1 - 2 / (exp(2x) + 1) would cancel."""
    square = x * x
    series = (((0.015739683 * square - 0.052303962) * square + 0.13315298) * square - 0.33332768) * square
    return tl.where(square < 0.36, series * x + x, 1 - 2 * reciprocal(tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def tanh_bfloat16(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 11 bits."""
    if PORTABLE:
        return tanh(x)
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def gelu_bfloat16(x: tl.tensor) -> tl.tensor:
    """The erf form, fitted as the sigmoid of an odd quintic. Within 3e-5 everywhere."""
    square = tl.minimum(x * x, 50.0)
    return x * reciprocal(1 + tl.exp2(x * (-2.301121339 + square * (0.00101426306 * square - 0.106775724))))


@triton.jit
def mish(x: tl.tensor) -> tl.tensor:
    """tanh(log(1 + e)) = n / (n + 2), where n = e (e + 2) and e = exp(x)."""
    e = tl.exp2(tl.minimum(x, 20.0) * LOG2E)
    n = e * (e + 2)
    return x * (n * reciprocal(n + 2))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log(1 + e), where e = exp(-|x|); and log(1 + e) = 2 atanh(s), where s = e / (2 + e) <= 1/3."""
    e = tl.exp2(tl.abs(x) * -LOG2E)
    s = e * reciprocal(2 + e)
    q = s * s
    series = 2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13)))))
    return tl.maximum(x, 0.0) + s * (2 + q * series)


@triton.jit
def logaddexp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return maximum(a, b) + softplus(tl.where(a == b, 0.0, -tl.abs(a - b)))


@triton.jit
def logsum_along(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    return tl.reduce(x, axis, logaddexp, keep_dims=keep_dims)


@triton.jit
def rank_of(x: tl.tensor) -> tl.tensor:
    """An integer that orders floats as sorting does: the two zeros are equal, and NaN comes last."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x != x, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF))


@triton.jit
def ranked(rank: tl.tensor) -> tl.tensor:
    return (rank ^ (rank >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def with_max_nan(x: tl.tensor) -> tl.tensor:
    """A NaN becomes the one that an atomic maximum keeps."""
    return tl.where(x != x, 0x7FFFFFFF, x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def with_min_nan(x: tl.tensor) -> tl.tensor:
    """A NaN becomes the one that an atomic minimum keeps."""
    return tl.where(x != x, -1, x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """Rounded, and still in fp32. Converted by itself, a value would go through the slow unit that does exp."""
    if PORTABLE:
        return x.to(tl.bfloat16).to(tl.float32)
    else:
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to nearest, because the tensor cores would truncate."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x != x, x, bits.to(tl.float32, bitcast=True))


@triton.jit
def nudged(x: tl.tensor) -> tl.tensor:
    """Half a last place of TF32 further from zero, so that the tensor cores, which truncate, round it to nearest."""
    if PORTABLE:
        return to_tf32(x)
    else:
        return tl.fma((x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True), 2.0**-11, x)


@triton.jit
def float16_scale(largest: tl.tensor) -> tl.tensor:
    """The power of two that brings `largest` into [2^14, 2^15). It is bounded, so that undoing two cannot overflow."""
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 127 - 48), 127 + 50)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exact_inverse(power_of_two: tl.tensor) -> tl.tensor:
    return ((254 << 23) - power_of_two.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def never_flushed(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x * scale, but no smaller than fp16 can hold unless x is zero. So a zero in the product is a true one."""
    return tl.where((x != 0) & (tl.abs(x * scale) < 2.0**-24), 2.0**-24, x * scale)


@triton.jit
def field_as_float(word: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """With the right exponent above them, the field's bits count in ones where they lie, so nothing is converted."""
    bits = word.to(tl.int32) & (2**BITS - 1 << SHIFT) | (150 - SHIFT << 23)
    return bits.to(tl.float32, bitcast=True) - 2.0 ** (23 - SHIFT)


@triton.jit
def half_fma(x: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """On pairs of 16-bit floats."""
    if PORTABLE:
        return (x.to(tl.float32) * tl.cast(scale, tl.float32) + tl.cast(bias, tl.float32)).to(x.dtype)
    else:
        code: tl.constexpr = "fma.rn." + ("bf16" if x.dtype == tl.bfloat16 else "f16") + "x2 $0, $1, $2, $3;"
        scale, bias = tl.cast(scale, x.dtype), tl.cast(bias, x.dtype)
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [x, scale, bias], x.dtype, True, 2)


@triton.jit
def field_as_half(
    word: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The field minus ZERO, two words at a time. It becomes the last bits of a float that counts in ones."""
    if BITS == 8 and tl.bfloat16 == DTYPE:  # which has room for seven
        return half_fma(field_as_half(word, SHIFT + 7, 1, 0, DTYPE), 128.0, field_as_half(word, SHIFT, 7, ZERO, DTYPE))
    elif PORTABLE:
        return (field_as_float(word, SHIFT, BITS) - ZERO).to(DTYPE)
    else:
        base: tl.constexpr = 128.0 if tl.bfloat16 == DTYPE else 1024.0
        shift, mask, exponent = tl.cast(SHIFT, tl.int16), tl.cast(2**BITS - 1, tl.int16), tl.cast(base, DTYPE)
        code: tl.constexpr = "{.reg .b32 t; shf.r.wrap.b32 t, $1, $1, $2; lop3.b32 $0, t, $3, $4, 0xea;}"
        field = tl.inline_asm_elementwise(code, "=r,r,r,r,r", [word, shift, mask, exponent], exponent.dtype, True, 2)
        return half_fma(field, 1.0, -base - ZERO)


@triton.jit
def unbounded(index: tl.tensor) -> tl.tensor:
    """The same index. Told that it is small, LLVM divides pairs of them in 16 bits, which ptxas 12 miscompiles."""
    return index + tl.program_id(2) * 2**15


@triton.jit
def split_columns(x: tl.tensor) -> tl.tuple:
    """Each column as a tile of its own. A thread holds its whole row, so nothing moves."""
    if x.shape[1] == 1:
        return (x,)
    else:
        first, second = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        return split_columns(first) + split_columns(second)


@triton.jit
def join_columns(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        return columns[0]
    else:
        halves = tl.join(join_columns(columns[: len(columns) // 2]), join_columns(columns[len(columns) // 2 :]))
        return halves.permute(0, 2, 1).reshape(halves.shape[0], len(columns))


@triton.jit
def split_gates(x: tl.tensor, GATES: tl.constexpr) -> tl.tuple:
    """x[0::GATES], x[1::GATES] and so on, each as one column."""
    return split_columns(
        x.reshape(x.shape[0] // GATES, GATES, x.shape[1]).permute(0, 2, 1).reshape(x.numel // GATES, GATES)
    )


@triton.jit
def every_column(x: tl.tensor, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """x[:, FIRST::STEP], padded with anything. A thread holds pairs of columns, so halving moves nothing."""
    if STEP % 2 == 0:
        halves = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        return every_column(halves[FIRST % 2], FIRST // 2, STEP // 2)
    elif FIRST + STEP == 1:
        return x
    else:
        columns = (FIRST + STEP * tl.arange(0, x.shape[1])) % x.shape[1]
        return tl.gather(x, columns[None, :].broadcast_to(x.shape), 1)


@triton.jit
def from_thread(x: tl.tensor, ALONG: tl.constexpr) -> tl.tensor:
    """The value of the thread that far along the warp, by a shuffle."""
    return tl.gather(x, ((tl.arange(0, 32) + (32 + ALONG)) % 32)[:, None], 0)


@triton.jit
def in_registers(x: tl.tensor) -> tl.tensor:
    """The same finite values. The result of a dot stays in registers as the left operand of the next."""
    k = tl.arange(0, x.shape[1])
    return tl.dot(x, (k[:, None] == k[None, :]).to(x.dtype)).to(x.dtype)


@triton.jit
def by_rows(x: tl.tensor) -> tl.tensor:
    """The same values, in the layout of a dot's result."""
    return tl.dot(tl.zeros((x.shape[0], 16), tl.float16), tl.zeros((16, x.shape[1]), tl.float16), x)


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """Wait for a dot. Otherwise Triton 3.6 lets the next step overwrite a left operand that is still being read from
    registers."""
    if PORTABLE:
        return total
    else:
        return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)


@triton.jit
def grouped_tile(tile: tl.tensor, TILES_M: tl.constexpr, TILES_N: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Renumber so that tiles which run together lie in GROUP rows, and share their operands in the L2 cache."""
    first = tile // (GROUP * TILES_N) * GROUP
    rows = tl.minimum(TILES_M - first, GROUP)
    within = tile % (GROUP * TILES_N)
    return first + within % rows + within // rows * TILES_M


@triton.jit
def let_next_kernel_start() -> None:
    if not INTERPRETED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_share(ptr: tl.tensor, BYTES: tl.constexpr, SHARE: tl.constexpr) -> None:
    """One thread sends for this program's share of a tensor, which then arrives in the L2 cache."""
    first = tl.program_id(0).to(tl.int64) * SHARE
    if INTERPRETED:
        pass
    elif first < BYTES:
        address, size = ptr.to(tl.int64) + first, tl.minimum(BYTES - first, SHARE).to(tl.int32)
        code: tl.constexpr = (
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
        )
        tl.inline_asm_elementwise(code, "=&r,l,r", [address, size], tl.int32, False, 1)


@triton.jit
def wait_for_earlier_kernels() -> None:
    if not INTERPRETED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def wait_for_all(counter_ptr: tl.tensor, COUNT: tl.constexpr, EARLY: tl.constexpr) -> None:
    """Publish this program's stores, and wait until COUNT programs have.

    With EARLY, the kernel was launched without waiting for the one that clears the counters, and waits for it here.
    The programs are neighbours in the grid, and far fewer than the card holds at once, so all of them can start.
    The interpreter runs programs one by one: there the kernel is launched again instead, and finds the earlier stores.
    """
    if not INTERPRETED:
        if EARLY:
            tl.extra.cuda.gdc_wait()
        tl.debug_barrier()
        arrived = tl.atomic_add(counter_ptr, 1, sem="acq_rel") + 1
        while arrived < COUNT:
            arrived = tl.atomic_add(counter_ptr, 0, sem="acquire")


@triton.jit
def never_blank(words: tl.tensor) -> tl.tensor:
    """The bits of the same floats, but for one NaN, which becomes another."""
    return tl.where(words == -1, words - 1, words)


@triton.jit
def awaited(pointers: tl.tensor, mask: tl.tensor | None) -> tl.tensor:
    """Read words again until none is blank. Each says by itself that it has arrived, so there is no flag or fence.

    The interpreter runs programs one by one: there the kernel is launched again for each step instead.
    """
    other: tl.constexpr = None if mask is None else 0
    words = tl.load(pointers, mask, other, volatile=True)
    if not INTERPRETED:
        while tl.max((words == -1).to(tl.int32)) > 0:
            words = tl.load(pointers, mask, other, volatile=True)
    return words


@triton.jit
def bfloat16_halves(x: tl.tensor) -> tl.tuple:
    """Their sum has 16 bits of x. The second is zero where the first is not finite."""
    high = x.to(tl.bfloat16)
    low = x - high.to(tl.float32)
    return high, tl.where(low == low, low, 0.0).to(tl.bfloat16)


@triton.jit
def dot_in_halves(weights: tl.tuple, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + weights @ x.T. An infinity meets only the high half, whose sign is the weight's."""
    high, low = bfloat16_halves(x)
    finite = tl.where(tl.abs(x) < 3e38, x, 0.0).to(tl.bfloat16)
    return tl.dot(weights[0], high.T, tl.dot(weights[0], low.T, tl.dot(weights[1], finite.T, total)))
