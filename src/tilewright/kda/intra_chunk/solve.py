"""From the products of a chunk's tokens to the rest of its operands: qk, the triangular solve, and w."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.intra_chunk.decays import Products, Triangle, allocate_triangle
from tilewright.kda.intra_chunk.inverse import invert_chunk, rounding_error
from tilewright.kda.intra_chunk.norms import Norms, overshoots
from tilewright.kda.intra_chunk.slices import (
    CHUNK,
    SLICE,
    SLICES,
    Form,
    OperandTargets,
    is_shared,
    store_square,
    store_tile,
)
from tilewright.kda.intra_chunk.spans import SQUARE
from tilewright.primitives.warp_matrices import (
    MATRIX,
    TILE,
    as_right,
    beside,
    dot,
    filled,
    halves,
    indices,
    read_column,
    read_row,
    read_shared,
    renamed,
)

SUMMANDS = gl.constexpr(gl.BlockedLayout([4, 1, 2], [1, 4, 8], [1, 4, 1], [2, 1, 0]))
EIGHT_ROWS = gl.constexpr(gl.BlockedLayout([1, 1, 2], [1, 8, 4], [4, 1, 1], [2, 1, 0]))
SUMS = gl.constexpr(gl.SliceLayout(0, SUMMANDS.value))


@gluon.jit
def allocate_lower(form: Form) -> Triangle:
    """Allocates the triangular system, in as many parts as the solve has.

    A repeated key rounds every entry alike, and those errors add up.
    """
    return allocate_triangle(gl.float16, [form.SOLVE_PARTS, TILE, TILE], SQUARE)


@gluon.jit
def sum_products(
    products: Products, norms: Norms, lower: Triangle, targets: OperandTargets, form: Form
) -> None:
    """Stores qk, and leaves in `lower` what each write takes from the earlier ones."""
    first = sum_quadrant(products.qk.first, products.kk.first, lower.first, 0, 0, norms)
    corner = sum_quadrant(products.qk.corner, products.kk.corner, lower.corner, TILE, 0, norms)
    second = sum_quadrant(products.qk.second, products.kk.second, lower.second, TILE, TILE, norms)
    qk = gl.join(gl.join(first, gl.zeros_like(first)), gl.join(corner, second))
    store_square(targets.qk, qk.permute(3, 0, 2, 1).reshape(CHUNK, CHUNK), form.APART)


@gluon.jit
def sum_quadrant(
    qk_parts: gl.shared_memory_descriptor,
    kk_parts: gl.shared_memory_descriptor,
    lower: gl.shared_memory_descriptor,
    ROW: gl.constexpr,
    COLUMN: gl.constexpr,
    norms: Norms,
) -> gl.tensor:
    i, j = tokens_of(ROW, COLUMN)
    qk, kk = gl.sum(qk_parts.load(SUMMANDS), 0), gl.sum(kk_parts.load(SUMMANDS), 0)
    qk = gl.where(j < i, qk, gl.where(j == i, of_rows(norms.own, ROW), 0.0)) * of_rows(norms.q_factor, ROW)
    k_factor_j = norms.k_factor.slice(COLUMN, TILE).load(gl.SliceLayout(0, SUMS))[None, :]
    kk = kk * of_rows(norms.loss, ROW) * k_factor_j
    kk = gl.where(j < i, kk, 0.0)
    lower.index(0).store(kk.to(gl.float16))
    if lower.shape[0] == 2:
        lower.index(1).store(rounding_error(kk, gl.float16))
    return qk.to(gl.bfloat16)


@gluon.jit
def tokens_of(ROW: gl.constexpr, COLUMN: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    i, j = gl.arange(0, TILE, gl.SliceLayout(1, SUMS)), gl.arange(0, TILE, gl.SliceLayout(0, SUMS))
    return ROW + i[:, None], COLUMN + j[None, :]


@gluon.jit
def of_rows(vector: gl.shared_memory_descriptor, ROW: gl.constexpr) -> gl.tensor:
    return vector.slice(ROW, TILE).load(gl.SliceLayout(1, SUMS))[:, None]


@gluon.jit
def solve_writes(
    lower: Triangle, norms: Norms, keys: gl.tensor, targets: OperandTargets, form: Form
) -> gl.tensor:
    """Stores solve and w, given the decayed keys as a right operand.

    Returns whether the chunk needed two parts, which few do that may.
    """
    if form.SOLVE_PARTS == 1:
        precise = gl.to_tensor(False)
        store_solve_and_w(lower, norms, keys, targets, form, 1)
    else:
        precise = overshoots(norms.erased)
        if precise:
            store_solve_and_w(lower, norms, keys, targets, form, 2)
        else:
            store_solve_and_w(lower, norms, keys, targets, form, 1)
    return precise


@gluon.jit
def store_solve_and_w(
    lower: Triangle, norms: Norms, keys: gl.tensor, targets: OperandTargets, form: Form, PARTS: gl.constexpr
) -> None:
    upper, below = store_solve(lower, norms, targets, form, PARTS)
    first_keys, _ = halves(keys)
    w = recall(upper * read_row(norms.loss.slice(0, TILE)), first_keys, PARTS)
    store_tile(targets.w, rounded(w, lower.first, norms.k_factor.slice(0, TILE), PARTS), 0, form.APART)
    w = recall(below * read_row(norms.loss), keys, PARTS)
    store_tile(targets.w, rounded(w, lower.second, norms.k_factor.slice(TILE, TILE), PARTS), TILE, form.APART)


@gluon.jit
def store_solve(
    lower: Triangle, norms: Norms, targets: OperandTargets, form: Form, PARTS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Stores solve, and returns each tile's rows of it without beta.

    Every warp inverts for itself, so that none waits for another.
    """
    first, corner, second = invert_chunk(
        parts_of(lower.first, PARTS), parts_of(lower.corner, PARTS), parts_of(lower.second, PARTS)
    )
    upper = first * read_column(norms.k_factor.slice(0, TILE))
    below = beside(corner, second) * read_column(norms.k_factor.slice(TILE, TILE))

    solve = renamed(own_rows(beside(upper, filled(0.0, TILE, TILE)), below), EIGHT_ROWS)
    solve *= norms.beta.load(gl.SliceLayout(0, gl.SliceLayout(1, EIGHT_ROWS)))[None, None, :]
    store_own_rows(targets.solve, solve.to(gl.bfloat16), form.APART)
    if PARTS == 2:
        store_own_rows(targets.solve_rest, rounding_error(solve, gl.bfloat16), form.APART)
    elif form.SOLVE_PARTS == 2:
        store_own_rows(targets.solve_rest, gl.zeros(solve.shape, gl.bfloat16, SLICES), form.APART)
    return upper, below


@gluon.jit
def parts_of(quadrant: gl.shared_memory_descriptor, PARTS: gl.constexpr) -> gl.tuple:
    if PARTS == 2:
        return quadrant.index(0), quadrant.index(1)
    else:
        return (quadrant.index(0),)


@gluon.jit
def recall(weights: gl.tensor, keys: gl.tensor, PARTS: gl.constexpr) -> gl.tensor:
    """A tile of w, which feeds the state back into itself.

    With a repeated key and beta near 2 its terms cancel, and weights in a single bf16 part leave enough
    error to make the recurrence diverge.
    """
    w = filled(0.0, TILE, SLICE)
    if PARTS == 2:
        w = dot(rounding_error(weights, gl.bfloat16), keys, w)
    return dot(weights.to(gl.bfloat16), keys, w)


@gluon.jit
def rounded(
    w: gl.tensor,
    lower: gl.shared_memory_descriptor,
    k_factor: gl.shared_memory_descriptor,
    PARTS: gl.constexpr,
) -> gl.tensor:
    """Rounds w to bf16. Rows with one key write to one place, so the tile's last row takes back their errors.

    With beta near 2, `-lower / 2` says how alike two keys are.
    """
    if PARTS == 2:
        alike = read_shared(lower.index(0), MATRIX).to(gl.float32) * (read_column(k_factor) * -0.5)
        _, i, _ = indices(alike)
        shares = gl.where(i == TILE - 1, alike * (1 / read_row(k_factor)), 0.0)
        w = dot(shares.to(gl.bfloat16), as_right(rounding_error(w, gl.bfloat16)), w)
    return w.to(gl.bfloat16)


@gluon.jit
def own_rows(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    """Selects each warp's quarter of the rows of two tiles."""
    warp, _, _ = indices(upper)
    upper, lower = halves(gl.where(warp < 2, upper, lower))
    warp, _, _ = indices(upper)
    return gl.where(warp % 2 == 0, upper, lower)


@gluon.jit
def store_own_rows(target: gl.tensor, rows: gl.tensor, APART: gl.constexpr) -> None:
    if not is_shared(target):
        rows = gl.convert_layout(rows, SLICES)
    store_square(target, rows.reshape(CHUNK, CHUNK), APART)
