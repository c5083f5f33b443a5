"""The small, hard input on which a tuned prefill or backward pass is tried."""

from collections.abc import Callable
from typing import Any

import torch

from tilewright.kda.backward.problem import Gradients
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.kda.reference import recurrent_kda
from tilewright.runtime.accuracy import relative_error
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.trial import normals

FUSED: dict[str, Any] = dict.fromkeys(
    ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "state_v_first"), True
)
"""The options of a call that leaves the norm and both activations to the kernel."""


HEADS, LENGTHS = 2, [357, 0, 33, *[1] * 13]
"""The trial's batch. `hopper` streams the long sequence and scans the rest on the chip, so both are tried."""


def trial_error(
    run: Callable[[KdaInputs[torch.Tensor], KdaOptions], Any], device: torch.device, per_head: bool
) -> float:
    """With a gate for each head a batch has one schedule, so the other is tried without the long sequence."""
    return max(_error_on(x, run, device, per_head) for x in (LENGTHS, LENGTHS[1:])[: 1 + per_head])


def _error_on(
    lengths: list[int],
    run: Callable[[KdaInputs[torch.Tensor], KdaOptions], Any],
    device: torch.device,
    per_head: bool,
) -> float:
    tensors = _hard_inputs(lengths, per_head)
    inputs = KdaInputs(**{name: x.to(device) for name, x in tensors.items()})
    out, state, *_ = run(inputs, KdaOptions(output_final_state=True, **FUSED))
    want_out, want_state = recurrent_kda(**tensors, **FUSED)
    return max(relative_error(out.cpu(), want_out, 2), relative_error(state.cpu(), want_state, 1))


def gradient_error(
    differentiate: Callable[..., Gradients], backend: Backend, device: torch.device, per_head: bool
) -> float:
    """It leaves out the parameters, whose gradients on two heads can be small by chance."""
    tensors, options = _hard_inputs(LENGTHS[:4], per_head), KdaOptions(output_final_state=True, **FUSED)
    d_out, d_final = normals(tensors["v"].shape, tensors["initial_state"].shape)
    inputs = KdaInputs(**{name: x.to(device) for name, x in tensors.items()})
    got = differentiate(inputs, options, backend, d_out.to(device), d_final.float().to(device), False)
    exact = KdaInputs(**{name: x.double() if x.is_floating_point() else x for name, x in tensors.items()})
    want = differentiate(exact, options, "torch", d_out.double(), d_final.double(), False)
    return max(relative_error(got[x].cpu(), want[x]) for x in want if x not in ("A_log", "dt_bias"))


def _hard_inputs(lengths: list[int], per_head: bool) -> dict[str, Any]:
    """Ragged and empty sequences, with one head that forgets at once and one that hardly does."""
    rows = (1, sum(lengths), HEADS)
    shapes = dict.fromkeys("qkvg", (*rows, 128)) | {"beta": rows, "dt_bias": (HEADS, 128)}
    shapes |= {"g": rows, "dt_bias": (HEADS,)} if per_head else {}
    tensors: dict[str, Any] = dict(zip(shapes, normals(*shapes.values()), strict=True)) | {
        "A_log": torch.tensor([5.3, -5.0], device="cpu"),
        "initial_state": normals((len(lengths), HEADS, 128, 128))[0].float(),
        "cu_seqlens": torch.tensor([0, *lengths], device="cpu").cumsum(0),
    }
    tensors["dt_bias"] = tensors["dt_bias"].float()  # as in models, whose calls then share the binaries
    return tensors
