"""`triton_kernels` and humming behind one interface: experts in, and a function from a batch to its call out.

Each repacks the weights first, outside its time.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.bench.moe.workloads import Batch, Experts
from tilewright.epilogues.api import as_gate
from tilewright.epilogues.device import evaluate, output_of
from tilewright.epilogues.operands import parse_graph
from tilewright.quant import QuantizedTensor
from tilewright.runtime.tensors import cdiv

Call = Callable[[], Tensor]
BLOCK = 1024


def _interleaved(experts: Experts) -> QuantizedTensor:
    if experts.model.is_gpt_oss:
        return experts.gate_up
    return experts.gate_up[:, torch.arange(experts.gate_up.shape[1]).view(2, -1).T.flatten()]


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def k3_activation(both: tl.tensor) -> tl.tensor:
    gate, up = both.reshape(both.shape[0], both.shape[1] // 2, 2).split()
    return 100 * fast_tanh(gate * 0.25) * tl.sigmoid(gate) * fast_tanh(up * 0.04)


def triton_kernels(experts: Experts) -> Callable[[Batch], Call]:
    """Release 3.5.1, as vLLM ships it and sets it up. The router's top-k is left out of its time."""
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels import routing, swiglu, tensor, topk
    from triton_kernels.tensor_details import layout

    def repacked(weight: QuantizedTensor, bias: Tensor | None) -> dict[str, Any]:
        values, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        codes = tensor.convert_layout(
            tensor.wrap_torch_tensor(weight.codes.mT, dtype=tensor.FP4), values, **options
        )
        values, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        padded = torch.nn.functional.pad(weight.scales, (0, -weight.scales.shape[-1] % 4))
        scales = tensor.convert_layout(tensor.wrap_torch_tensor(padded.mT), values, **options)
        precision = ogs.PrecisionConfig(weight_scale=scales)
        return {"w": codes, "bias": None if bias is None else bias.float(), "precision_config": precision}

    ogs.update_opt_flags_constraints({"split_k": 1})
    model, activation = experts.model, ogs.FusedActivation(ogs.FnSpecs("k3", k3_activation, ()), (), 2)
    if model.is_gpt_oss:
        activation = ogs.FusedActivation(
            ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit")), (1.702, 7.0), 2
        )
    first, second = (
        repacked(_interleaved(experts), experts.gate_up_bias),
        repacked(experts.down, experts.down_bias),
    )

    def bind(batch: Batch) -> Call:
        weights, ids, chosen = topk.topk(batch.logits, model.top_k, apply_softmax=True)
        if model.ranks > 1:
            weights, ids, chosen = routing.prune_routing(
                weights, ids, chosen, batch.logits.shape[1], model.ranks
            )

        def call() -> Tensor:
            data, gather, scatter = routing.routing_from_bitmatrix(
                chosen, weights, ids, model.experts, model.top_k
            )
            inner = ogs.matmul_ogs(
                batch.x, **first, routing_data=data, gather_indx=gather, fused_activation=activation
            )
            return ogs.matmul_ogs(
                inner, **second, routing_data=data, scatter_indx=scatter, gammas=data.gate_scal
            )

        return call

    return bind


@triton.jit
def activate_pairs(
    both: tl.tensor,
    inner: tl.tensor,
    pairs: tl.tensor,
    WIDTH: tl.constexpr,
    GRAPH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair, first = tl.load(pairs + tl.program_id(0)), tl.program_id(1) * BLOCK
    source, column = 2 * first + tl.arange(0, 2 * BLOCK), first + tl.arange(0, BLOCK)
    gate, up = (
        tl.load(both + pair * 2 * WIDTH + source, source < 2 * WIDTH).to(tl.float32).reshape(BLOCK, 2).split()
    )
    tl.store(inner + pair * WIDTH + column, evaluate(GRAPH, (gate, up))[output_of(GRAPH, 0)], column < WIDTH)


@triton.jit
def combine_pairs(
    outer: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pair = token * TOP_K + tl.arange(0, TOP_K)[:, None]
    weight = tl.load(weights + pair).to(tl.float32)
    rows = tl.load(outer + pair * WIDTH + column[None, :], (weight != 0) & (column[None, :] < WIDTH), 0.0)
    tl.store(out + token * WIDTH + column, tl.sum(rows * weight, 0), column < WIDTH)


def humming(experts: Experts) -> Callable[[Batch], Call]:
    """Its indexed products. Of what it leaves to its host, the sort is not timed, and the rest is above."""
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    def layer_of(weight: QuantizedTensor, bias: Tensor | None) -> Any:
        count, n, k = weight.shape
        sizes = {
            "shape_n": n,
            "shape_k": k,
            "num_experts": count,
            "pad_n_to_multiple": 256,
            "pad_k_to_multiple": 128,
        }
        with weight.device:
            layer = HummingLayer(
                **sizes,
                weight_config={"quant_method": "mxfp4"},
                has_bias=bias is not None,
                torch_dtype=torch.bfloat16,
            )
        layer.load_from_tensors(
            {"weight": weight.codes, "weight_scale": weight.scales} | ({} if bias is None else {"bias": bias})
        )
        layer.transform()
        return layer

    model = experts.model
    layers = layer_of(_interleaved(experts), experts.gate_up_bias), layer_of(experts.down, experts.down_bias)

    def bind_product(layer: Any, batch: Batch, top_k: int) -> Callable[..., Tensor]:
        expected = cdiv(batch.ids.numel(), model.ranks)
        config = get_heuristics_config(layer.humming_config, expected, gemm_type="indexed")
        block_m, all_experts = config["block_shape"][0], model.experts * model.ranks
        *_, rows, owners, _ = generate_moe_tensors(batch.ids, all_experts, "indexed", block_m)
        padded = ((owners < model.experts).sum() * block_m).int()
        options = {
            "compute_config": json.dumps({"gemm_type": "indexed"}),
            "tuning_config": json.dumps(config),
        }
        indices = {"sorted_ids": rows, "expert_ids": owners, "num_tokens_padded": padded}
        return functools.partial(layer, **indices, **options, top_k=top_k, valid_shape_m=expected)

    def bind(batch: Batch) -> Call:
        first, second = bind_product(layers[0], batch, model.top_k), bind_product(layers[1], batch, 1)
        is_here, graph = (
            batch.ids < model.experts,
            parse_graph(as_gate(experts.arguments(batch)["activation"])),
        )
        pairs, weights = is_here.flatten().nonzero(), batch.weights * is_here

        def call() -> Tensor:
            both, inner, outer = (
                batch.x.new_empty(is_here.numel(), n) for n in (2 * model.inner, model.inner, model.hidden)
            )
            first(batch.x, both)
            activate_pairs[len(pairs), cdiv(model.inner, BLOCK)](
                both, inner, pairs, model.inner, graph, BLOCK
            )
            second(inner, outer)
            out = torch.empty_like(batch.x)
            combine_pairs[len(out), cdiv(model.hidden, BLOCK)](
                outer, weights, out, model.hidden, model.top_k, BLOCK
            )
            return out

        return call

    return bind


PEERS = {"triton_kernels": triton_kernels, "humming": humming}
"""Each has the name of its package."""
