"""The Gated DeltaNet benchmark: prefill beside FlashInfer and FLA, decode beside FLA, and a Qwen3.5 layer."""

import importlib.util
from collections.abc import Iterator

import torch

from tilewright.bench import peers, timing
from tilewright.bench.checks import WrongResult
from tilewright.bench.kda import check_and_time
from tilewright.bench.layer import LayerCases
from tilewright.bench.report import OURS, Row
from tilewright.bench.serving import ServingCases
from tilewright.bench.workloads import GDN_SHAPES, Workload, make_gdn_workload

WIDTH = 2048
"""Qwen3.5-35B-A3B's. In a wider layer the projections take more of the time."""
OLMO_HEADS, OLMO_DIMS = 30, (96, 192)


def measure(device: torch.device) -> Iterator[Row]:
    # Prefill last: once the profiler has timed FLA's, every launch is slower.
    for part in (measure_layer, measure_decode, measure_prefill):
        yield from part(device)


def measure_layer(device: torch.device) -> Iterator[Row]:
    if not importlib.util.find_spec("transformers"):
        return
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    config, gates = qwen.Qwen3_5TextConfig(hidden_size=WIDTH), make_gdn_workload(16, 32, [1], device)
    with device, torch.no_grad():
        stock = qwen.Qwen3_5GatedDeltaNet(config, layer_idx=0)
        stock.A_log.copy_(gates.A_log)
        stock.dt_bias.copy_(gates.dt_bias)
        cases = LayerCases(stock, config, "torch_chunk_gated_delta_rule")
    yield from (part() for part in (cases.prefill, cases.decode))


@torch.inference_mode()
def measure_decode(device: torch.device) -> Iterator[Row]:
    yield from ServingCases(device, with_fla=peers.GDN_PEERS["fla"].installed(), per_head=True).decode()


@torch.inference_mode()
def measure_prefill(device: torch.device) -> Iterator[Row]:
    bandwidth = timing.copy_bytes_per_us(device)
    rivals = {name: peer for name, peer in peers.GDN_PEERS.items() if peer.installed()}
    entrants = {OURS: peers.Peer(peers.tilewright, installed=lambda: True)} | rivals

    def row(table: str, shape: str, workload: Workload) -> Row:
        want = workload.solve()
        results = {name: check_and_time(name == OURS, x, workload, want) for name, x in entrants.items()}
        if results[OURS].status != "ok":
            raise WrongResult(f"on {shape}, the errors are {results[OURS].errors}")
        return Row(
            table=table,
            case={"shape": shape, "floor_us": workload.floor_bytes() / bandwidth},
            results=results,
        )

    for shape, sizes in GDN_SHAPES.items():
        yield row("Gated DeltaNet's prefill", shape, make_gdn_workload(*sizes, device))
    olmo = make_gdn_workload(OLMO_HEADS, OLMO_HEADS, [8192], device, OLMO_DIMS)
    yield row("With OLMo Hybrid's heads, on the portable kernels", f"h{OLMO_HEADS}_1x8192", olmo)
