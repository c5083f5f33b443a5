"""The public functions of Gated DeltaNet, which is KDA with one gate for all of a head's channels."""

from typing import Any

import torch
from torch import Tensor

from tilewright.kda import op
from tilewright.kda.calls import UNSPECIFIED, check_prefill_arguments, prefill, state_layout
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.runtime.checks import check_tensors

_PER_CHANNEL = "g must have shape [B, T, HV], got {}. For a gate for each channel, call {}_kda"


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = UNSPECIFIED,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_offsets: Tensor | None = None,
    snapshot_states: Tensor | None = None,
    snapshot_indices: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
    batch_invariant: bool = False,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> tuple[Any, ...]:
    """The gated delta rule over whole sequences, with the signature of FLA 0.6's function of this name.

    For each value head and token, with a state `S` of shape [K, V]:

        S = exp(g) S;    S += k (beta (v - S^T k))^T;    o = scale S^T q

    The results, the gradients and every other argument are as for `chunk_kda`.

    Args:
        g: [B, T, HV]. The log decay, at most 0; or with `use_gate_in_kernel` the gate's input.
        use_gate_in_kernel: The log decay is `-exp(A_log) * softplus(g + dt_bias)`.
        A_log, dt_bias: [HV]; zeros by default.
        chunk_indices, disable_recompute, max_num_seqs: Hints for FLA's kernels. They change no result.
    """
    check_prefill_arguments(cp_context, chunk_size)
    if getattr(g, "ndim", 3) != 3:
        raise ValueError(_PER_CHANNEL.format(list(g.shape), "chunk"))
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = KdaInputs(
        q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, state_indices, has_initial_state,
        snapshot_offsets, snapshot_states, snapshot_indices, out,
    )  # fmt: skip
    options = KdaOptions(
        scale=None if scale is None else float(scale),
        output_final_state=bool(output_final_state),
        use_qk_l2norm_in_kernel=bool(use_qk_l2norm_in_kernel),
        use_gate_in_kernel=bool(use_gate_in_kernel),
        use_beta_sigmoid_in_kernel=bool(use_beta_sigmoid_in_kernel),
        allow_neg_eigval=bool(allow_neg_eigval),
        state_v_first=state_layout(state_v_first, transpose_state_layout, state_indices),
        history_spacing=chunk_size if return_intermediate_states else 0,
        batch_invariant=bool(batch_invariant),
    )
    return prefill(inputs, options, backend, process_group, cu_seqlens_cpu, use_graph)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = UNSPECIFIED,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule token by token, for decode, with the signature of FLA 0.6's function of this name.

    Every argument means what it means for `chunk_gated_delta_rule`. Without `g` nothing decays, and `beta`
    is ones by default. `gk` and `gv` are refused.

    Returns:
        The output, [B, T, HV, V] in v's dtype, and the final states or None.
    """
    if gk is not None or gv is not None:
        name = "gv" if gk is None else "gk"
        raise NotImplementedError(
            f"{name} is not supported. fused_recurrent_kda takes a gate for each channel"
        )
    if g is None or beta is None:
        check_tensors(["v"], [v], ["v"])
        if g is None and use_gate_in_kernel:
            raise ValueError("use_gate_in_kernel needs g, the gate's input")
        g = v.new_zeros(v.shape[:3]) if g is None else g
        beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if getattr(g, "ndim", 3) != 3:
        raise ValueError(_PER_CHANNEL.format(list(g.shape), "fused_recurrent"))
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = KdaInputs(
        q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, state_indices, has_initial_state,
        out=out,
    )  # fmt: skip
    options = KdaOptions(
        scale=None if scale is None else float(scale),
        output_final_state=bool(output_final_state),
        use_qk_l2norm_in_kernel=bool(use_qk_l2norm_in_kernel),
        use_gate_in_kernel=bool(use_gate_in_kernel),
        use_beta_sigmoid_in_kernel=bool(use_beta_sigmoid_in_kernel),
        allow_neg_eigval=bool(allow_neg_eigval),
        state_v_first=state_layout(state_v_first, transpose_state_layout, state_indices),
        recurrent=True,
    )
    return op.call(inputs, options, backend, 0)[:2]
