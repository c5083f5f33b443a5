"""From a slice of codes in shared memory to wgmma's left operand in registers.

Four threads share a row, and each takes a quarter of the slice: adjacent codes, under one scale.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gemm.common.operands import OperandArguments
from tilewright.primitives.gluon import powers_of_two


def _e2m1(in_row: int) -> list[str]:
    """The PTX that decodes so many words of each of two rows. Their scales' bytes `e` share a register.

    A sign at bit 15 and a magnitude at bit 6 make a bf16 that is 2^126 too small, so it is multiplied by 2^(e
    - 1). From e = 129 on, bf16 has no such number. Weights are hardly ever that large, so a warp skips the
    second product, by 2^(e - 128), unless one of its threads needs it.
    """
    words = 2 * in_row
    factors = {f"v{n}": f"c{n % words // in_row}" for n in range(4 * words)}
    for_each_row = "mov.b32 {h0, h1}, c; mov.b32 c0, {h0, h0}; mov.b32 c1, {h1, h1};"
    lines = [
        f".reg .b16 h<2>; .reg .b32 u, e, least, k4, k16, k256, c<2>, v<{len(factors)}>; .reg .pred p;",
        # Shifts to the left are products, by factors that ptxas cannot know: a grid's second size is 1. It
        # would put some on the integer pipe, which the masks already fill, and cost an expert up to 11%.
        "mov.u32 t, %nctaid.y; add.u32 k4, t, 3; add.u32 k16, t, 15; add.u32 k256, t, 255;",
        f"prmt.b32 e, ${5 * words}, ${6 * words}, 0x5410; mov.b32 c, 0x00800080; min.u16x2 least, e, c;",
        f"mad.lo.u32 c, least, 128, 0x3F003F00; {for_each_row}",
    ]
    for n in range(words):
        # One selection places the sign and the magnitude of an odd nibble, and those of its even
        # neighbour 4 bits lower.
        word, pairs = f"${4 * words + n}", list(factors)[n::words]
        lines += [
            f"mul.lo.u32 t, {word}, k4; mul.lo.u32 u, {word}, k256;",
            f"lop3.b32 {pairs[1]}, t, u, 0x88008800, 0xD8;",
            f"shr.u32 t, {word}, 6; lop3.b32 {pairs[3]}, t, {word}, 0x88008800, 0xD8;",
            f"mul.lo.u32 {pairs[0]}, {pairs[1]}, k16; mul.lo.u32 {pairs[2]}, {pairs[3]}, k16;",
            *(f"and.b32 {v}, {v}, 0x81C081C0; mul.bf16x2 {v}, {v}, {factors[v]};" for v in pairs),
        ]
    return [
        *lines,
        "setp.eq.u32 p, e, least; vote.sync.all.pred p, p, -1; @p bra.uni SCALED;",
        "mov.b32 c, 0x00800080; max.u16x2 t, e, c; shl.b32 t, t, 7;",
        "mov.b32 c, 0; fma.rn.bf16x2 t, t, c, t;",  # byte 255 came as infinity, and this makes it NaN
        f"mov.b32 c, 0x3F003F00; mul.bf16x2 c, t, c; {for_each_row}",
        *(f"mul.bf16x2 {v}, {v}, {factor};" for v, factor in factors.items()),
        "SCALED:",
        *(f"mov.b32 ${n}, {v};" for n, v in enumerate(factors)),
    ]


def _int4(pair: int, two_part_scale: bool) -> str:
    """A nibble in the mantissa of 128 is 136 more than its value."""
    two_parts = f"mul.bf16x2 c, t, $6; fma.rn.bf16x2 ${pair}, t, $5, c;"
    product = two_parts if two_part_scale else f"mul.bf16x2 ${pair}, t, $5;"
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


MXFP4_2_WORDS, MXFP4_4_WORDS = (_block(_e2m1(words)) for words in (2, 4))
INT4, INT4_TWO_PART = (_block([_int4(pair, two_part) for pair in range(4)]) for two_part in (False, True))
INT8 = _block([_int8(pair) for pair in range(2)])


@gluon.constexpr_function
def run_layout(block_n: int, halves: int, warps: int) -> gl.DistributedLinearLayout:
    """The layout of [block_n, 4 threads, halves of words], with rows as in wgmma's left operand."""
    registers = [[0, 0, n] for n in powers_of_two(1, halves)]
    registers += [[n, 0, 0] for n in (8, *powers_of_two(16 * warps, block_n))]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    across_warps = [[n, 0, 0] for n in powers_of_two(16, 16 * warps)]
    return gl.DistributedLinearLayout(registers, lanes, across_warps, [], [block_n, 4, halves])


@gluon.jit
def upcast(
    tile: gl.shared_memory_descriptor, weight: OperandArguments, scale_bits: gl.tensor, LEFT: gl.constexpr
) -> gl.tensor:
    """A tile of 16-bit halves of words, as bf16 elements.

    The two halves of a word are decoded together, so its n-th pair is the n-th element of each. wgmma
    wants a thread's pairs 8 apart; that makes the order along K (word, pair, thread, half).
    """
    BLOCK_N: gl.constexpr = tile.shape[0]
    HALVES: gl.constexpr = tile.shape[1] // 4
    runs = gl.zeros([BLOCK_N, 4, HALVES], tile.dtype, run_layout(BLOCK_N, HALVES, gl.num_warps()))
    loaded = tile.load(runs.reshape(tile.shape).type.layout).reshape(runs.shape)
    codes = gl.convert_layout(loaded, runs.type.layout, assert_trivial=True)
    if weight.FORMAT == "int8":
        a, b = gl.inline_asm_elementwise(INT8, "=r,=r,r", [codes], [gl.bfloat16, gl.bfloat16], True, 2)
        pairs = gl.join(a, b)
    elif weight.FORMAT == "mxfp4":
        CODE: gl.constexpr = MXFP4_2_WORDS if HALVES == 4 else MXFP4_4_WORDS
        pairs = decode_nibbles(CODE, [codes, scale_bits[:, :, None]], HALVES, 3)
    else:
        pairs = decode_int4(codes, scale_bits[:, :, None], weight.scales.data.dtype.element_ty)
    PAIRS: gl.constexpr = pairs.numel // codes.numel
    ordered = pairs.reshape(BLOCK_N, 4, HALVES // 2, 2, PAIRS).permute(0, 2, 4, 1, 3)
    return gl.convert_layout(ordered.reshape(BLOCK_N, 4 * HALVES * PAIRS), LEFT, assert_trivial=True)


@gluon.jit
def decode_int4(codes: gl.tensor, scale_bits: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
    if gl.bfloat16 == SCALE:
        return decode_nibbles(INT4, [codes, scale_bits.to(gl.int16)], 1, 2)
    else:
        # The scale in two parts, so that the product is rounded only once.
        bits = scale_bits.to(gl.int32 if gl.float32 == SCALE else gl.int16)
        scale = bits.to(SCALE, bitcast=True).to(gl.float32)
        high = scale.to(gl.bfloat16)
        low = (scale - high.to(gl.float32)).to(gl.bfloat16)
        return decode_nibbles(INT4_TWO_PART, [codes, high, low], 1, 3)


@gluon.jit
def decode_nibbles(
    CODE: gl.constexpr, operands: gl.tuple, WORDS: gl.constexpr, INPUTS: gl.constexpr
) -> gl.tensor:
    """`CODE` decodes `WORDS` words at once. For each, the operands fill `INPUTS` registers."""
    CONSTRAINTS: gl.constexpr = constraints(4 * WORDS, INPUTS * WORDS)
    a, b, c, d = gl.inline_asm_elementwise(
        CODE, CONSTRAINTS, operands, [gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16], True, 2 * WORDS
    )
    return gl.join(gl.join(a, c), gl.join(b, d))


@gluon.constexpr_function
def constraints(outputs: int, inputs: int) -> str:
    return ",".join(["=r"] * outputs + ["r"] * inputs)
