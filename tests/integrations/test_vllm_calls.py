"""The vLLM plugin without vLLM: its layers' calls, rebuilt tensor for tensor.

`hosts/vllm/test_plugin.py` holds `vllm_call` to the arguments that the real layers pass.
"""

import pytest
import torch

from tests.support.cases import (
    DEVICE,
    TOLERANCE,
    assert_close,
    assert_identical,
    assert_right,
    boundaries,
    raw_case,
    rows,
)
from tilewright.integrations.vllm.layers import LAYERS
from tilewright.kda.reference import log_decay, recurrent_kda

LAYER_CLASSES = {
    "kimi_linear": "KimiGatedDeltaNetAttention",
    "kimi_k3": "KimiK3DeltaAttention",
    "glm": "Glm5NextLinearAttention",
    "bailing": "BailingMoeV3KimiDeltaAttention",
}
LENGTHS = [1, 150, 64, 200]
"""A decode rides along with the prefills of its batch."""
HEADS = 12 if DEVICE == "cuda" else 2


def columns(x, start, width, skip=0):
    """x's values, as they lie in a projection that is `width` wide, after `skip` rows of other tokens."""
    tokens, size = skip + x.shape[1], x[0, 0].numel()
    projection = x.new_full((tokens, width), torch.nan)
    return projection[:, start : start + size].view(1, tokens, *x.shape[2:])[:, skip:].copy_(x)


def after_other_tokens(x, skip):
    return columns(x, x.storage_offset() % x.stride(1), x.stride(1), skip)


def vllm_call(model, case):
    """The keywords with which a model's layer would ask for `case`, in a batch with no checkpoint."""
    heads, dim = case["q"].shape[2:]
    size = heads * dim
    call = {name: case[name] for name in ("q", "k", "v", "initial_state", "lower_bound")} | {
        "cu_seqlens": case["cu_seqlens"].int(),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "checkpoint_state": None,
        "checkpoint_offsets": None,
    }
    A_log, g_bias = torch.nn.Parameter(case["A_log"]), torch.nn.Parameter(case["dt_bias"].flatten())
    raw_gate = {"raw_g": case["g"], "A_log": A_log, "g_bias": g_bias}
    ready_beta = {"beta": case["beta"].float().sigmoid(), "safe_gate": case["lower_bound"] is not None}
    if model == "kimi_linear":
        return call | raw_gate | {"raw_beta": columns(case["beta"], 3 * size, 3 * size + heads + dim)}
    if model == "kimi_k3":
        width = 4 * size + dim + heads
        raw_beta = columns(case["beta"], 4 * size + dim, width + -width % 16)
        return call | raw_gate | {"raw_beta": raw_beta, "out": None}
    if model == "glm":
        packed = {name: columns(case[name], n * size, 3 * size) for n, name in enumerate("qkv")}
        return call | packed | raw_gate | ready_beta | {"A_log": torch.nn.Parameter(A_log.view(1, 1, -1, 1))}
    g = log_decay(case["g"].float(), case["A_log"], case["dt_bias"], case["lower_bound"])
    return call | ready_beta | {"g": g}


def model_case(model):
    return raw_case(LENGTHS, HEADS, gate="softplus" if model == "kimi_linear" else "bounded_slow")


@torch.inference_mode()
def prefill(model, call):
    return LAYERS[LAYER_CLASSES[model]].kernel.replacement(**call)


def with_checkpoints(call, offsets):
    buffer = torch.full_like(call["initial_state"], 7)
    return call | {"checkpoint_state": buffer, "checkpoint_offsets": boundaries(*offsets).int()}


def after_speculative_tokens(call, count):
    """Kimi-K3 slices its gate, beta and output, where the other layers gather."""
    layer_out = call["v"].new_full((1, count + call["v"].shape[1], *call["v"].shape[2:]), 7)
    sliced = {name: after_other_tokens(call[name], count) for name in ("raw_g", "raw_beta")}
    return call | sliced | {"out": layer_out[:, count:]}, layer_out


@pytest.mark.parametrize("model", LAYER_CLASSES)
def test_a_layers_call_gives_the_recurrence(model):
    case = model_case(model)
    assert_right(case, prefill(model, vllm_call(model, case)))


@pytest.mark.parametrize("model", ["glm", "bailing"])
def test_without_safe_gate_the_bound_that_is_passed_anyway_is_ignored(model):
    case = raw_case(LENGTHS, HEADS, gate="softplus")
    assert_right(case, prefill(model, vllm_call(model, case) | {"lower_bound": -5.0}))


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model", LAYER_CLASSES)
def test_a_checkpoint_holds_the_state_after_its_offset_and_zero_asks_for_none(model, state_dtype):
    case = model_case(model)
    case["initial_state"] = case["initial_state"].to(state_dtype)
    offsets = [0, 128, 0, 64]
    call = with_checkpoints(vllm_call(model, case), offsets)
    assert_right(case, prefill(model, call))

    for n, (start, offset) in enumerate(zip(case["cu_seqlens"].tolist(), offsets, strict=False)):
        got = call["checkpoint_state"][n : n + 1]
        if offset:
            _, want = recurrent_kda(**rows(case, start, start + offset, case["initial_state"][n : n + 1]))
            assert_close(got, want, TOLERANCE[torch.bfloat16], head_axis=1)
        else:
            assert (got == 7).all()
    assert call["checkpoint_offsets"].tolist() == offsets  # the next layer reads them too


def test_after_speculative_tokens_only_the_prefills_rows_of_the_output_are_written():
    case = model_case("kimi_k3")
    call, layer_out = after_speculative_tokens(vllm_call("kimi_k3", case), 3)
    _, state = prefill("kimi_k3", call)
    assert_right(case, (layer_out[:, 3:], state))
    assert (layer_out[:, :3] == 7).all()


def test_glm_may_cut_off_the_rows_that_its_fused_decode_took():
    case = model_case("glm")
    call = vllm_call("glm", case)
    sliced = {name: after_other_tokens(call[name], 3) for name in ("q", "k", "v", "raw_g")}
    assert_right(case, prefill("glm", call | sliced))


@pytest.mark.parametrize("model", ["kimi_k3", "glm"])
def test_q_k_and_v_may_be_planes_of_one_convolutions_output(model):
    """Kimi-K3's are with a float32 convolution cache, and GLM's on Blackwell."""
    case = model_case(model)
    planes = dict(zip("qkv", torch.stack([case[name] for name in "qkv"]), strict=True))
    assert_right(case, prefill(model, vllm_call(model, case) | planes))


@pytest.mark.gpu
@pytest.mark.parametrize("model", LAYER_CLASSES)
def test_a_call_never_waits_for_the_device_so_it_can_be_captured(model):
    call = with_checkpoints(vllm_call(model, model_case(model)), [0, 128, 0, 64])
    want = prefill(model, call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = prefill(model, call)
    graph.replay()
    assert_identical(got, want)
