"""Inputs for `tw.moe`, and its result in float64, pair by pair. A case is a dict of its arguments."""

import torch

from tests.support.cases import DEVICE
from tests.support.products import exact, quantized
from tilewright.runtime.accuracy import relative_error

FORMATS = ["mxfp4", "int4", "int4:32", "int4:64", "int8", "plain"]
TOLERANCE = 5e-3


def moe_case(ids, experts, sizes=(128, 128), format="mxfp4", dtype=torch.bfloat16, biased=True):
    """`sizes` is H and I. `format` can be a pair, for `gate_up` and `down`."""
    generator = torch.Generator().manual_seed(0)
    ids, (hidden, inner) = torch.as_tensor(ids), sizes
    first, second = (format, format) if isinstance(format, str) else format

    def normal(*shape, scale=1.0):
        return (scale * torch.randn(shape, generator=generator)).to(DEVICE, dtype)

    return {
        "x": normal(len(ids), hidden),
        "gate_up": quantized(normal(experts, 2 * inner, hidden, scale=max(hidden, 1) ** -0.5), first),
        "down": quantized(normal(experts, hidden, inner, scale=max(inner, 1) ** -0.5), second),
        "expert_ids": ids.to(DEVICE),
        "expert_weights": normal(*ids.shape),
        "gate_up_bias": normal(experts, 2 * inner, scale=0.3) if biased else None,
        "down_bias": normal(experts, hidden, scale=0.3) if biased else None,
    }


def routed(tokens, top_k, low, high):
    """Random ids from `low` up to `high`, which may repeat in a token."""
    return torch.randint(low, high, (tokens, top_k), generator=torch.Generator().manual_seed(1))


def with_counts(counts):
    """One id for each token, shuffled, so that expert `n` gets `counts[n]` rows."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(1)), None]


def oracle(case):
    """Runs every expert on every token, and shares no code with the reference."""
    x, gate_up, down = (exact(case[name]) for name in ("x", "gate_up", "down"))
    biases = [0 if case.get(n) is None else case[n].double()[:, None] for n in ("gate_up_bias", "down_bias")]
    both = x @ gate_up.mT + biases[0]
    gate, up = (both[..., ::2], both[..., 1::2]) if case.get("interleaved") else both.chunk(2, -1)
    activation = case.get("activation", lambda gate, up: torch.nn.functional.silu(gate) * up)
    outputs = activation(gate, up) @ down.mT + biases[1]
    chosen = case["expert_ids"] == torch.arange(len(down), device=x.device)[:, None, None]
    return (outputs * case["expert_weights"].double().where(chosen, 0).sum(-1, keepdim=True)).sum(0)


def assert_right(case, got, tolerance=TOLERANCE):
    want = oracle(case)
    assert got.shape == want.shape
    assert got.is_contiguous()
    assert relative_error(got, want) <= tolerance
    assert relative_error(got, want, 0) <= 4 * tolerance  # so that one wrong token cannot hide
