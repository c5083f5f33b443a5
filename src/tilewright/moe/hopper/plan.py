"""Which calls the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass

from tilewright.gemm.hopper.plan import LinearTile
from tilewright.gemm.schedule import element_bytes
from tilewright.moe.problem import MoeProblem, Projection
from tilewright.moe.schedule import ProductSchedule, ScratchLayout, lay_out, schedule_product
from tilewright.runtime.device import HOPPER_SHARED_BYTES, PROVEN, Device
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import VECTOR_BYTES, cdiv, round_up

MOST_STAGES, MOST_SPLITS = 4, 2
FEW_PLACES, FEW_SLOTS, FEW_EXPERTS = 256, 16, 256
"""The most padded ids, slots and experts for which every program of the gather can afford to sort."""


@dataclass(frozen=True)
class Heights:
    """The rows for which a class's kernel has a main loop. A tile takes the least that holds it."""

    rows: tuple[int, ...]


TINY, SMALL = Heights((8,)), Heights((8, 16, 32))
SHORT, TALL = Heights((8, 16, 32, 64)), Heights((64, 128, 160, 192, 256))


@dataclass(frozen=True)
class GroupedProduct:
    """One launch: either product, for one class of tiles."""

    heights: Heights
    tile: LinearTile
    stages: int
    splits: int
    tail: int
    """The slices of the last K tile, if the rest are padding and are skipped. Otherwise it is 0."""
    schedule: ProductSchedule


@dataclass(frozen=True)
class MoeHopperPlan:
    gate_up: tuple[GroupedProduct, ...]
    """One for each class, from the shortest tiles up. All have one `slice`, as have those of `down`."""
    down: tuple[GroupedProduct, ...]
    layout: ScratchLayout
    sorts: bool
    """Whether the sort is a launch of its own. For a few tokens, the gather finds their rows itself."""


def decline(problem: MoeProblem, device: Device) -> str | None:
    reason = device.why_no_hopper_kernels() or problem.why_no_kernel()
    if reason is None and not (problem.is_empty or all(map(_tma_can_read, (problem.gate_up, problem.down)))):
        return f"needs H and I in multiples of 16, and contiguous weight rows of {VECTOR_BYTES}-byte vectors"
    return reason


def _tma_can_read(projection: Projection) -> bool:
    spec = projection.weight.codes.spec
    return spec.vector_width > 1 and spec.shape[-1] % spec.vector_width == 0 and projection.width % 16 == 0


def choose_classes(problem: MoeProblem) -> list[Heights]:
    """Any choice is right for any routing, since an expert with more rows gets more tiles.

    Most ids may be other ranks', so the mean of the rows is only a bound, and the tokens count too.
    """
    mean = problem.pairs / problem.experts
    if problem.tokens <= 16:
        return [TINY]
    if problem.tokens <= 64 or mean <= 8:
        return [SMALL]
    return [SHORT] if problem.tokens <= 512 or mean <= 32 else [SHORT, TALL]


def choose_tile(heights: Heights, projection: Projection, classes: list[Heights]) -> LinearTile:
    """All `classes` read the same rows, whose order depends on the slice, so they must agree on it."""
    size, block_m = element_bytes(projection.weight), heights.rows[-1]
    if heights in (TINY, SMALL):
        resident = 3 if size < 1 else 2 if size < 2 else 1
        return LinearTile(block_m, 64, 256, 128, warpgroups=1, resident=resident)
    slice = (64 if size < 1 else 32) * (1 if TALL in classes else 2)
    if heights == SHORT:
        return LinearTile(block_m, 128, 128, slice, warpgroups=2, resident=2 if size < 2 else 1)
    return LinearTile(block_m, 128, 2 * slice, slice, warpgroups=2, resident=1)


def choose_splits(problem: MoeProblem, classes: list[Heights]) -> int:
    """For a few tokens the second product has too few tiles to fill the GPU, so programs share a tile's K."""
    k_tiles = cdiv(problem.down.k, choose_tile(classes[0], problem.down, classes).block_k)
    return min(MOST_SPLITS, k_tiles) if classes == [TINY] else 1


def plan(problem: MoeProblem, device: Device) -> MoeHopperPlan:
    classes = choose_classes(problem)
    splits = choose_splits(problem, classes)
    outer_pitch, inner_pitch = (
        round_up(x.k, choose_tile(classes[0], x, classes).slice) for x in (problem.gate_up, problem.down)
    )

    def product(heights: Heights, projection: Projection, width: int, splits: int = 1) -> GroupedProduct:
        tile = choose_tile(heights, projection, classes)
        stage_bytes = int(tile.block_k * (2 * tile.block_m + element_bytes(projection.weight) * tile.block_n))
        # The epilogue transposes 4 KiB for each warpgroup, and the driver and the barriers take up to 2 KiB.
        stages = (HOPPER_SHARED_BYTES // tile.resident - 4096 * tile.warpgroups - 2048) // stage_bytes
        schedule = schedule_product(problem, projection, device, tile[:2], width, tile.resident, splits)
        tail = cdiv(projection.k, tile.slice) % (tile.block_k // tile.slice) if splits == 1 else 0
        return GroupedProduct(heights, tile, min(stages, MOST_STAGES), splits, tail, schedule)

    return MoeHopperPlan(
        gate_up=tuple(product(x, problem.gate_up, inner_pitch) for x in classes),
        down=tuple(product(x, problem.down, problem.down.width, splits) for x in classes),
        layout=lay_out(problem, [x.rows[-1] for x in classes], inner_pitch, outer_pitch, splits=splits),
        sorts=problem.tokens * problem.padded_k > FEW_PLACES
        or problem.top_k > FEW_SLOTS
        or problem.experts > FEW_EXPERTS,
    )


BACKEND = Backend(
    name="hopper", decline=decline, plan=plan, launches="tilewright.moe.hopper.launch", proven=PROVEN
)
