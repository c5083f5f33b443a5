"""The plans of the convolutions, for invented GPUs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilewright.conv.dispatch import CONVOLUTION, describe
from tilewright.runtime.device import HOPPER_SHARED_BYTES, Device

H100 = Device("H100", "sm_90", "3.6.0", multiprocessors=132)
CHANNELS, TAPS = st.integers(2, 1600), st.integers(1, 16)


def plan_for(backend, inputs, outputs, taps, length=100):
    x = torch.empty(inputs, taps + length, dtype=torch.bfloat16, device="meta")
    return CONVOLUTION.select(describe(x, x.new_empty(outputs, inputs, taps)), H100, backend).plan


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@given(inputs=CHANNELS, outputs=CHANNELS, taps=TAPS, length=st.integers(0, 10**6))
def test_scratch_holds_the_packed_weight_and_the_copy_in_whole_k_tiles(
    backend, inputs, outputs, taps, length
):
    plan = plan_for(backend, inputs, outputs, taps, length)
    packing = plan.packing
    assert 0 <= packing.in_channels - inputs < plan.block_k
    assert packing.in_channels % plan.block_k == 0
    assert packing.scales_offset >= 2 * taps * packing.in_channels * max(packing.out_channels, outputs)
    assert packing.size - packing.scales_offset >= 2 * (taps + length) * packing.in_channels


@given(inputs=CHANNELS, outputs=CHANNELS, taps=TAPS)
def test_hoppers_pipeline_fits_and_has_room_to_advance(inputs, outputs, taps):
    plan = plan_for("hopper", inputs, outputs, taps)
    stage_bytes = 2 * plan.block_k * (plan.tile.block_m + sum(plan.tile.widths))
    assert plan.stages >= 2  # a stage is freed only once the next has arrived
    assert plan.tile.resident * plan.stages * stage_bytes < HOPPER_SHARED_BYTES


@pytest.mark.parametrize(("length", "backend"), [(8192, "short"), (441_000, "hopper")])
def test_a_last_layer_is_short_only_for_a_chunk_though_it_has_few_outputs(length, backend):
    x = torch.empty(96, length, dtype=torch.bfloat16, device="meta")
    assert CONVOLUTION.select(describe(x, x.new_empty(1, 96, 7)), H100).backend.name == backend
