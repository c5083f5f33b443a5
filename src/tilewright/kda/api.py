"""The public KDA functions: FLA's arguments in, one description of the call out."""

from typing import Any

import torch
from torch import Tensor

from tilewright.kda import op
from tilewright.kda.calls import UNSPECIFIED, check_prefill_arguments, prefill, state_layout
from tilewright.kda.problem import KdaInputs, KdaOptions

_PER_HEAD = "g must have shape [B, T, HV, K], got {}. For a gate for each head, call {}_gated_delta_rule"


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = UNSPECIFIED,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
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
    """Kimi Delta Attention over whole sequences, with the signature and meaning of FLA 0.6's `chunk_kda`.

    For each value head and token, with a state `S` of shape [K, V]:

        S = diag(exp(g)) S;    S += k (beta (v - S^T k))^T;    o = scale S^T q

    Gradients flow from the output and the final states to q, k, v, g, beta, `A_log`, `dt_bias` and
    `initial_state`, unless the call has a buffer to write or returns intermediate states.

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V]. Value head `j` uses q and k of head `j // (HV / H)`.
        g: [B, T, HV, K]. The log decay, at most 0; or with `use_gate_in_kernel` the gate's input.
        beta: [B, T, HV]. The writing strength; or with `use_beta_sigmoid_in_kernel` its logit.
        scale: `K ** -0.5` by default.
        initial_state: [N, HV, K, V] for N sequences; zeros by default.
        output_final_state: Return the final states, in float32, instead of None.
        use_qk_l2norm_in_kernel: Divide q and k by `sqrt(sum(x^2) + 1e-6)`.
        use_gate_in_kernel: The log decay is `-exp(A_log) * softplus(g + dt_bias)`, or with `lower_bound`
            it is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`. Without this flag, those three
            arguments are ignored.
        use_beta_sigmoid_in_kernel: The writing strength is `sigmoid(beta)`.
        allow_neg_eigval: It is `2 * sigmoid(beta)` instead.
        return_intermediate_states: Also return the state that enters every `chunk_size`-th token of each
            sequence, as [B, NT, HV, K, V] in k's dtype. With `cu_seqlens` this synchronises once to
            find NT, unless `cu_seqlens_cpu` or `use_graph` is given.
        state_v_first: All states end in [V, K] instead of [K, V].
        cu_seqlens: [N + 1], int32 or int64: the boundaries of N sequences packed into a batch of 1.
            Rows outside them are padding, and their output is zero.
        A_log: [HV]; zeros by default.
        dt_bias: [HV * K] or [HV, K]; zeros by default.
        state_indices: [N]. Makes `initial_state` a pool of slots that is updated in place, and the state
            returned None. A sequence whose index is negative is padding: it touches no slot and its
            output is zero. Duplicates are undefined. `state_v_first` must be given with it.
        has_initial_state: [N]. Where it is false, a sequence starts from zero.
        snapshot_offsets, snapshot_states: [N] and [N, HV, K, V]. Row `n` gets the state after that many
            tokens of sequence `n`: nothing if negative, NaN if past the end or no multiple of 16.
        snapshot_indices: [N]. The row for sequence `n`'s snapshot, instead of `n`; none if there is no such
            row. `snapshot_states` may then be the pool itself, with slots that `state_indices` does not name.
        out: The buffer for the output, in the output's dtype or in float32. It may be v itself.
        backend: "auto" for the fastest that takes the call, "triton" or "torch".
        batch_invariant: Ask that a sequence's bits do not depend on the rest of its batch.
        process_group: Its ranks hold consecutive parts of each sequence, and all make this call. The
            initial and the final states are those of the whole sequences.
        safe_gate, disable_recompute, max_num_seqs: Hints for FLA's kernels. They change no result.

    Returns:
        The output, [B, T, HV, V] in q's dtype; the final states or None; and the intermediate states
        if they were asked for.
    """
    check_prefill_arguments(cp_context, chunk_size)
    if getattr(g, "ndim", 4) == 3:
        raise ValueError(_PER_HEAD.format(list(g.shape), "chunk"))
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError(
            "safe_gate with use_gate_in_kernel means the bounded gate, so it needs a lower_bound"
        )
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    inputs = KdaInputs(
        q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, state_indices, has_initial_state,
        snapshot_offsets, snapshot_states, snapshot_indices, out,
    )  # fmt: skip
    options = KdaOptions(
        scale=None if scale is None else float(scale),
        output_final_state=bool(output_final_state),
        use_qk_l2norm_in_kernel=bool(use_qk_l2norm_in_kernel),
        use_gate_in_kernel=bool(use_gate_in_kernel),
        lower_bound=None if lower_bound is None else float(lower_bound),
        use_beta_sigmoid_in_kernel=bool(use_beta_sigmoid_in_kernel),
        allow_neg_eigval=bool(allow_neg_eigval),
        state_v_first=state_layout(state_v_first, transpose_state_layout, state_indices),
        history_spacing=chunk_size if return_intermediate_states else 0,
        batch_invariant=bool(batch_invariant),
    )
    return prefill(inputs, options, backend, process_group, cu_seqlens_cpu, use_graph)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = UNSPECIFIED,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention token by token, for decode, with the signature of FLA 0.6's function of this name.

    Every argument means what it means for `chunk_kda`, which is faster from a few tokens a sequence on.

    Returns:
        The output, [B, T, HV, V] in v's dtype, and the final states or None.
    """
    if getattr(g, "ndim", 4) == 3:
        raise ValueError(_PER_HEAD.format(list(g.shape), "fused_recurrent"))
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    inputs = KdaInputs(
        q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, state_indices, has_initial_state,
        out=out,
    )  # fmt: skip
    options = KdaOptions(
        scale=None if scale is None else float(scale),
        output_final_state=bool(output_final_state),
        use_qk_l2norm_in_kernel=bool(use_qk_l2norm_in_kernel),
        use_gate_in_kernel=bool(use_gate_in_kernel),
        lower_bound=None if lower_bound is None else float(lower_bound),
        use_beta_sigmoid_in_kernel=bool(use_beta_sigmoid_in_kernel),
        allow_neg_eigval=bool(allow_neg_eigval),
        state_v_first=state_layout(state_v_first, transpose_state_layout, state_indices),
        recurrent=True,
    )
    return op.call(inputs, options, backend, 0)[:2]
