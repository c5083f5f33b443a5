"""Each lane walks along a segment of time for a few channels, with both filters' windows in registers.

*Pair* p is the upsampled samples 2 p - 1 and 2 p, which both come from x[p - 3 : p + 3]. Output t sums the
pairs t - 2 to t + 3. So a step takes one input, makes one pair, and finishes one output.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.activations.anti_aliased.snake import load_parameters, snake
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait

WINDOW = tl.constexpr(6)
"""The samples in a window, and the steps in a round, after which each value is in its first register."""


class Segments(NamedTuple):
    length: tl.int64
    vectors: tl.int64
    """The channels, in vectors."""
    count: tl.int64
    """The segments of a sequence."""
    rounds: tl.int64
    VECTOR: tl.constexpr
    LANES: tl.constexpr


@triton.jit
def snake_anti_aliased(
    x: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    parameters: tl.tuple,
    y: tl.tensor,
    segments: Segments,
    LOGSCALE: tl.constexpr,
    FAST_SINE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """x and y are channels-last. A program takes `LANES` lanes of one sequence."""
    pdl_launch_dependents(PDL)
    length, vectors, rounds = (
        segments.length.to(tl.int32),
        segments.vectors.to(tl.int32),
        segments.rounds.to(tl.int32),
    )
    programs, pitch = (
        tl.cdiv(vectors * segments.count.to(tl.int32), segments.LANES),
        vectors * segments.VECTOR,
    )
    lane = tl.program_id(0) % programs * segments.LANES + tl.arange(0, segments.LANES)[:, None]
    channel = lane % vectors * segments.VECTOR + tl.arange(0, segments.VECTOR)[None, :]
    first = lane // vectors * (rounds * WINDOW - 5)
    sequence = tl.program_id(0) // programs * segments.length * pitch
    source, target = x + sequence + channel, y + sequence + channel
    pdl_wait(PDL)

    window, upcoming = load_rows(source, first - 6, length, pitch), load_rows(source, first, length, pitch)
    alpha, gain = load_parameters(parameters, channel, LOGSCALE)
    up_taps, down_taps = load_taps(up, 2.0), load_taps(down, 1.0)
    window = [row.to(tl.float32) for row in window]
    sums, last = [tl.zeros_like(alpha) for _ in window[1:]], tl.zeros_like(alpha)
    for done in range(0, rounds * WINDOW, WINDOW):
        samples = window + [row.to(tl.float32) for row in upcoming]
        upcoming = load_rows(source, first + done + WINDOW, length, pitch)
        pairs: tl.tuple = ()
        for n in tl.static_range(WINDOW):
            p = first + done + n - 2
            odd = snake(upsample(samples[n + 1 : n + 7], up_taps, 0), alpha, gain, FAST_SINE)
            even = snake(upsample(samples[n + 1 : n + 7], up_taps, 1), alpha, gain, FAST_SINE)
            odd = tl.where(p > length, last, odd)
            last = tl.where(p >= length, odd, even)
            pairs += ((odd, last),)
        for n in tl.static_range(WINDOW):
            odd, even = pairs[n]
            if n <= 2:  # before the sequence, pair 0's even sample is repeated
                odd, even = (
                    tl.where(first + done == 0, pairs[2][1], odd),
                    tl.where(first + done == 0, pairs[2][1], even),
                )
            sums = downsample(sums, odd, even, down_taps)
            t = first + done + n - 5
            tl.store(target + t * pitch, sums[0], (done + n >= 5) & (t < length))
            sums = sums[1:]
        window = samples[WINDOW:]


@triton.jit
def load_rows(source: tl.tensor, first: tl.tensor, length: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    rows: tl.tuple = ()
    for n in tl.static_range(WINDOW):
        rows += (tl.load(source + tl.minimum(tl.maximum(first + n, 0), length - 1) * pitch),)
    return rows


@triton.jit
def load_taps(taps: tl.tensor, factor: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for n in tl.static_range(2 * WINDOW):
        values += (factor * tl.load(taps + n).to(tl.float32),)
    return values


@triton.jit
def upsample(window: tl.tuple, taps: tl.tuple, PHASE: tl.constexpr) -> tl.tensor:
    total = window[WINDOW - 1] * taps[PHASE]
    for n in tl.static_range(1, WINDOW):
        total += window[WINDOW - 1 - n] * taps[2 * n + PHASE]
    return total


@triton.jit
def downsample(sums: tl.tuple, odd: tl.tensor, even: tl.tensor, taps: tl.tuple) -> tl.tuple:
    """Adds a pair to the five outputs under way, from the oldest on, and starts a sixth."""
    result: tl.tuple = ()
    for n in tl.static_range(WINDOW - 1):
        result += (sums[n] + odd * taps[10 - 2 * n] + even * taps[11 - 2 * n],)
    result += (odd * taps[0] + even * taps[1],)
    return result
