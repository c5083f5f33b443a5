"""Inputs and assertions that tests share. A KDA case is a dict of `chunk_kda`'s arguments.

A case whose g has no axis of channels is Gated DeltaNet's, and goes to its functions.
"""

import math
import os

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.bench.workloads import make_workload
from tilewright.kda.reference import log_decay, recurrent_kda
from tilewright.runtime.accuracy import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-12}
PER_TOKEN = ("q", "k", "v", "g", "beta")
UNCACHED = "PYTORCH_NO_CUDA_MEMORY_CACHING"
"""Gives each tensor an allocation, and so bounds, of its own."""
PER_HEAD = False
"""Whether new cases have a gate for each head. A test that is marked `both_gates` runs with either value."""


def raw_case(lengths, heads=2, gate="softplus", dtype=torch.bfloat16, seed=0, dims=(128, 128)):
    """A packed batch with an initial state, and with the norm and both activations fused."""
    case = make_workload(heads, lengths, gate, DEVICE, dtype, seed, dims).arguments()
    return per_head(case) if PER_HEAD else case


def per_head(case):
    """Gives a raw case one gate for each head, as slow as its slower channels. It is never bounded."""
    changes = {"g": case["g"][..., 0].contiguous(), "dt_bias": case["dt_bias"].quantile(0.25, dim=1)}
    changes["A_log"] = case["A_log"] + math.log(-(case["lower_bound"] or -1))
    return {name: x for name, x in case.items() if name != "lower_bound"} | changes


def ready_case(lengths, **options):
    """As `raw_case`, with nothing left to fuse. The gate is float32, as transformers passes it."""
    raw = raw_case(lengths, **options)
    dtype = raw["q"].dtype
    return {
        "q": F.normalize(raw["q"].float(), dim=-1).to(dtype),
        "k": F.normalize(raw["k"].float(), dim=-1).to(dtype),
        "v": raw["v"],
        "g": log_decay(raw["g"].float(), raw["A_log"], raw["dt_bias"], raw.get("lower_bound")),
        "beta": raw["beta"].sigmoid(),
        "initial_state": raw["initial_state"],
        "state_v_first": True,
        "cu_seqlens": raw["cu_seqlens"],
    }


def dense(case):
    """A case whose sequences have one length, as a batch of them."""
    batch = len(case["cu_seqlens"]) - 1
    return case | {name: case[name][0].unflatten(0, (batch, -1)) for name in PER_TOKEN} | {"cu_seqlens": None}


def rows(case, start, end, initial_state):
    """Some rows of a packed case, as one sequence."""
    tokens = {name: case[name][:, start:end] for name in PER_TOKEN}
    return case | tokens | {"cu_seqlens": boundaries(0, end - start), "initial_state": initial_state}


def boundaries(*values):
    return torch.tensor(values, device=DEVICE)


def prefill_of(case):
    return tw.chunk_kda if case["g"].ndim == 4 else tw.chunk_gated_delta_rule


def decode_of(case):
    return tw.fused_recurrent_kda if case["g"].ndim == 4 else tw.fused_recurrent_gated_delta_rule


def run(case, backend, **options):
    return prefill_of(case)(**case, output_final_state=True, backend=backend, **options)


def decode(case, backend, **options):
    return decode_of(case)(**case, output_final_state=True, backend=backend, **options)


def assert_close(got, want, tolerance, head_axis):
    assert got.shape == want.shape
    if want.numel():
        assert relative_error(got, want, head_axis) <= tolerance


def oracle(case):
    """Under memcheck every allocation goes to the driver, and the recurrence makes several a token."""
    if UNCACHED not in os.environ:
        return recurrent_kda(**case)
    on_cpu = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in case.items()}
    return [result.to(DEVICE) for result in recurrent_kda(**on_cpu)]


def assert_right(case, results, tolerance=None):
    """The worst head of the output and of the final state, against the float64 recurrence."""
    tolerance = tolerance or TOLERANCE[case["q"].dtype]
    out, state = oracle(case)
    assert results[0].dtype == case["q"].dtype
    assert_close(results[0], out, tolerance, head_axis=2)
    assert_close(results[1], state, tolerance, head_axis=1)


def assert_identical(got, want):
    for a, b in zip(got, want, strict=True):
        assert torch.equal(a, b)


class Recorder(TorchDispatchMode):
    """Notes the arguments with which Tilewright's ops are called."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tilewright":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def assert_passes_opcheck(call):
    with Recorder() as recorder:
        call()
    [(op, args)] = recorder.calls
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
