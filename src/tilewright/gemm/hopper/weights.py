"""From a slice of codes in shared memory to wgmma's left operand in registers.

Four threads share a row, and each takes a quarter of the slice: adjacent codes, under one scale.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gemm.stages.factors import Source
from tilewright.gemm.stages.matrices import pointers


def _e2m1(pair: int) -> str:
    """One product moves the magnitude to bit 6 and the sign to bit 15: a bf16 that is 2^126 too small.

    Scale byte 255 arrives as infinity, which `0 * inf + inf` turns into NaN.
    """
    mask, spread = (0x000F000F, 0x1040) if pair % 2 == 0 else (0x00F000F0, 0x104)
    return (
        f"shr.u32 t, $4, {pair // 2 * 8}; and.b32 t, t, {mask}; mul.lo.u32 t, t, {spread};"
        "and.b32 t, t, 0x81C081C0; mov.b32 c, 0x7E807E80; mul.bf16x2 t, t, c;"
        f"mov.b32 c, 0; fma.rn.bf16x2 c, $5, c, $5; mul.bf16x2 ${pair}, t, c;"
    )


def _int4(pair: int, two_part_scale: bool) -> str:
    """A nibble in the mantissa of 128 is 136 more than its value."""
    product = (
        f"mul.bf16x2 c, t, $6; fma.rn.bf16x2 ${pair}, t, $5, c;"
        if two_part_scale
        else f"mul.bf16x2 ${pair}, t, $5;"
    )
    return (
        f"shr.u32 t, $4, {4 * pair}; lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA;"
        f"mov.b32 c, 0x43084308; sub.bf16x2 t, t, c; {product}"
    )


def _int8(pair: int) -> str:
    """The low seven bits in the mantissa of 128, less 128 or, under the sign bit, 256."""
    return (
        f"shr.u32 t, $2, {8 * pair}; lop3.b32 c, t, 0x00800080, 0x43004300, 0xEA;"
        f"lop3.b32 t, t, 0x007F007F, 0x43004300, 0xEA; sub.bf16x2 ${pair}, t, c;"
    )


def _block(lines: list[str]) -> gl.constexpr:
    return gl.constexpr("{ .reg .b32 t, c;" + "".join(lines) + "}")


MXFP4 = _block([_e2m1(pair) for pair in range(4)])
INT4, INT4_TWO_PART = (_block([_int4(pair, two_part) for pair in range(4)]) for two_part in (False, True))
INT8 = _block([_int8(pair) for pair in range(2)])


@gluon.constexpr_function
def run_layout(channels: int, halves: int, warps: int) -> gl.DistributedLinearLayout:
    """[channels, 4 threads, halves of words]. Channels are spread as in wgmma's left operand."""

    def bits(first: int, end: int) -> list[int]:
        return [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]

    registers = [[0, 0, n] for n in bits(1, halves)] + [[n, 0, 0] for n in (8, *bits(16 * warps, channels))]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    across_warps = [[n, 0, 0] for n in bits(16, 16 * warps)]
    return gl.DistributedLinearLayout(registers, lanes, across_warps, [], [channels, 4, halves])


@gluon.jit
def fetch_scales(
    weight: Source, first_channel: gl.tensor, first_k: gl.tensor, RUNS: gl.constexpr
) -> gl.tensor:
    """The bits of each thread's scale in the slice that starts at `first_k`, as [channels, 4].

    Past the matrix, the nearest scale stands in; the activations are 0 there, or the sums unused.
    """
    GROUP: gl.constexpr = 32 if weight.FORMAT == "mxfp4" else 128
    CODES: gl.constexpr = 16  # to a scale, in both formats
    BITS: gl.constexpr = weight.scales.data.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.SliceLayout(2, RUNS)
    channel = first_channel + gl.arange(0, RUNS.shape[0], gl.SliceLayout(1, layout))[:, None]
    k = first_k + 4 * RUNS.shape[2] * gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :]
    last_group = (weight.vectors * weight.VECTOR).to(gl.int32) // CODES - 1
    source = pointers(weight.scales, gl.minimum(channel, weight.rows - 1), gl.minimum(k // GROUP, last_group))
    # The hint brings a row's later scales to L2 now, so that no turn waits for DRAM. Marked `.nc`, the
    # load would sink to its use.
    LOAD: gl.constexpr = load_instruction(BITS)
    return gl.inline_asm_elementwise(LOAD, "=r,l", [source], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def load_instruction(bits: int) -> str:
    return f"ld.global.L2::256B.u{bits} $0, [$1];"


@gluon.jit
def upcast(
    tile: gl.shared_memory_descriptor, weight: Source, scale_bits: gl.tensor, LEFT: gl.constexpr
) -> gl.tensor:
    """A tile of 16-bit halves of words, as bf16 elements.

    The two halves of a word are decoded together, so its n-th pair is the n-th element of each. wgmma
    wants a thread's pairs 8 apart; that makes the order along K (word, pair, thread, half).
    """
    CHANNELS: gl.constexpr = tile.shape[0]
    HALVES: gl.constexpr = tile.shape[1] // 4
    runs = gl.zeros([CHANNELS, 4, HALVES], tile.dtype, run_layout(CHANNELS, HALVES, gl.num_warps()))
    loaded = tile.load(runs.reshape(tile.shape).type.layout).reshape(runs.shape)
    codes = gl.convert_layout(loaded, runs.type.layout, assert_trivial=True)
    if weight.FORMAT == "int8":
        a, b = gl.inline_asm_elementwise(INT8, "=r,=r,r", [codes], [gl.bfloat16, gl.bfloat16], True, 2)
        pairs = gl.join(a, b)
    elif weight.FORMAT == "mxfp4":
        scale = gl.maximum(scale_bits << 7, 1 << 6)  # byte 0 is the subnormal 2^-127
        pairs = decode_nibbles(MXFP4, "=r,=r,=r,=r,r,r", [codes, scale.to(gl.int16)[:, :, None]])
    else:
        pairs = decode_int4(codes, scale_bits[:, :, None], weight.scales.data.dtype.element_ty)
    PAIRS: gl.constexpr = pairs.numel // codes.numel
    ordered = pairs.reshape(CHANNELS, 4, HALVES // 2, 2, PAIRS).permute(0, 2, 4, 1, 3)
    return gl.convert_layout(ordered.reshape(CHANNELS, 4 * HALVES * PAIRS), LEFT, assert_trivial=True)


@gluon.jit
def decode_int4(codes: gl.tensor, scale_bits: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
    if gl.bfloat16 == SCALE:
        return decode_nibbles(INT4, "=r,=r,=r,=r,r,r", [codes, scale_bits.to(gl.int16)])
    else:
        # The scale in two parts, so that the product is rounded only once.
        bits = scale_bits.to(gl.int32 if gl.float32 == SCALE else gl.int16)
        scale = bits.to(SCALE, bitcast=True).to(gl.float32)
        high = scale.to(gl.bfloat16)
        low = (scale - high.to(gl.float32)).to(gl.bfloat16)
        return decode_nibbles(INT4_TWO_PART, "=r,=r,=r,=r,r,r,r", [codes, high, low])


@gluon.jit
def decode_nibbles(CODE: gl.constexpr, CONSTRAINTS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    a, b, c, d = gl.inline_asm_elementwise(
        CODE, CONSTRAINTS, operands, [gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16], True, 2
    )
    return gl.join(gl.join(a, c), gl.join(b, d))
