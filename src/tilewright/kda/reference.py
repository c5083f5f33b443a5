"""KDA in plain PyTorch, token by token, in float64: the specification and the oracle.

It takes the arguments of `chunk_kda` or of `chunk_gated_delta_rule`, checks nothing, and shares no code with
any backend. Autograd through it specifies the gradients.
"""

import itertools

import torch
import torch.nn.functional as F


def recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the final states."""
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    (batch, tokens, heads, key_dim), (value_heads, value_dim) = q.shape, v.shape[2:]
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = q * (key_dim**-0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(value_heads // heads, dim=2) for x in (q, k))
    decay = (log_decay(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g).exp()
    if decay.ndim == 3:
        decay = decay[..., None]
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)

    if cu_seqlens is None:
        spans = [(entry, 0, tokens) for entry in range(batch)]
    else:
        spans = [(0, start, end) for start, end in itertools.pairwise(cu_seqlens.tolist())]
    states = q.new_zeros(len(spans), value_heads, key_dim, value_dim)
    if initial_state is not None:
        states.copy_(initial_state.mT if state_v_first else initial_state)

    out, final_states = torch.zeros_like(v), torch.empty_like(states)
    for n, (b, start, end) in enumerate(spans):
        state = states[n]
        for t in range(start, end):
            state = state * decay[b, t, :, :, None]
            recalled = (k[b, t, :, None, :] @ state)[:, 0]
            written = beta[b, t, :, None] * (v[b, t] - recalled)
            state = torch.addcmul(state, k[b, t, :, :, None], written[:, None, :])
            out[b, t] = (q[b, t, :, None, :] @ state)[:, 0]
        final_states[n] = state
    return out, final_states.mT if state_v_first else final_states


def log_decay(
    g: torch.Tensor, A_log: torch.Tensor | None, dt_bias: torch.Tensor | None, lower_bound: float | None
) -> torch.Tensor:
    """The gate's activation, in g's dtype."""
    x = g if dt_bias is None else g + dt_bias.to(g.dtype).reshape(g.shape[2:])
    rate = 1.0 if A_log is None else A_log.to(g.dtype).reshape(-1, *[1] * (g.ndim - 3)).exp()
    if lower_bound is None:
        return -rate * F.softplus(x, threshold=40)
    return lower_bound * torch.sigmoid(rate * x)
