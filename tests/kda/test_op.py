"""KDA behaves as a PyTorch op."""

import pytest
import torch
from torch.autograd import forward_ad

from tests.support.cases import (
    DEVICE,
    assert_identical,
    assert_passes_opcheck,
    boundaries,
    decode,
    decode_of,
    prefill_of,
    raw_case,
    run,
)

pytestmark = [pytest.mark.backends("kda"), pytest.mark.both_gates]


@pytest.mark.parametrize("history", [False, True])
def test_opcheck_passes(history):
    assert_passes_opcheck(lambda: run(raw_case([20, 5]), "auto", return_intermediate_states=history))


def served(case):
    """With every buffer that a server can hand over."""
    return case | {
        "state_indices": boundaries(1, 0),
        "has_initial_state": boundaries(1, 0).bool(),
        "snapshot_offsets": boundaries(16, -1),
        "snapshot_states": torch.zeros_like(case["initial_state"]),
        "out": torch.zeros_like(case["v"]),
    }


def test_opcheck_passes_with_buffers():
    assert_passes_opcheck(lambda: run(served(raw_case([20, 5])), "auto"))


@pytest.mark.parametrize("pooled", [False, True])
def test_opcheck_passes_for_decode(pooled):
    options = {"state_indices": boundaries(1, 0)} if pooled else {}
    assert_passes_opcheck(lambda: decode(raw_case([1, 2]), "auto", **options))


def test_a_compiled_prefill_puts_its_snapshots_into_the_pool():
    def serve(case):
        snapshots = {"snapshot_states": case["initial_state"], "snapshot_indices": boundaries(2, 3)}
        return prefill_of(case)(**case | snapshots)[0]

    torch.compiler.reset()
    compiled = torch.compile(serve, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    got, want = (served(raw_case([20, 5])) for _ in range(2))
    for case in (got, want):
        case["initial_state"] = torch.cat([case["initial_state"], case.pop("snapshot_states")])
    assert torch.equal(compiled(got), serve(want))
    assert torch.equal(got["initial_state"], want["initial_state"])
    assert got["initial_state"].flatten(1).any(1).tolist() == [True, True, True, False]


def test_a_compiled_step_updates_the_callers_buffers():
    def serve(case):
        first, _ = prefill_of(case)(**case)
        token = {name: x for name, x in case.items() if name != "out" and "snapshot" not in name}
        return first + decode_of(case)(**token)[0]

    torch.compiler.reset()
    compiled = torch.compile(serve, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    got, want = (served(raw_case([20, 5])) for _ in range(2))
    assert torch.equal(compiled(got), serve(want))
    buffers = ("initial_state", "snapshot_states", "out")
    assert_identical([got[name] for name in buffers], [want[name] for name in buffers])


def test_a_compiled_call_with_flas_defaults_is_one_graph():
    case = raw_case([20])
    tensors = [case[name] for name in ("q", "k", "v", "g", "beta")]

    def layer(*tensors):
        return prefill_of(case)(*tensors, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True)[0]

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*tensors), layer(*tensors))


def test_a_gradient_through_a_buffer_is_refused_before_anything_is_written():
    case = served(raw_case([20, 5]))
    case["A_log"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        run(case, "auto")
    assert not case["out"].any()


def test_a_compiled_call_is_one_graph_for_any_length():
    def layer(case):
        out, state = prefill_of(case)(**case, output_final_state=True)
        return out * 2, state

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for lengths in ([20, 5], [7, 70, 3]):  # the second makes the shapes dynamic
        assert_identical(compiled(raw_case(lengths)), layer(raw_case(lengths)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(raw_case([9] * 5)), layer(raw_case([9] * 5)))


def test_meta_tensors_give_shapes():
    case = {name: x.to("meta") if isinstance(x, torch.Tensor) else x for name, x in raw_case([20, 5]).items()}
    out, state = run(case, "auto")
    assert (out.shape, state.shape, out.is_meta) == ((1, 25, 2, 128), (2, 2, 128, 128), True)


def test_a_gradient_beside_intermediate_states_is_refused_but_the_forward_pass_runs():
    case = raw_case([20])
    want = run(case, "auto", return_intermediate_states=True)
    case["q"].requires_grad_()
    got = run(case, "auto", return_intermediate_states=True)
    assert_identical(got, want)
    with pytest.raises(NotImplementedError, match="no backward pass with return_intermediate_states"):
        got[2].sum().backward()


def test_a_second_derivative_is_refused():
    case = raw_case([20])
    q, v = case["q"].requires_grad_(), case["v"].requires_grad_()
    [d_q] = torch.autograd.grad(run(case, "auto")[0].sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.autograd.grad(d_q.sum(), v)


def test_opcheck_passes_with_gradients():
    case = raw_case([20, 5])
    for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state"):
        case[name].requires_grad_()
    assert_passes_opcheck(lambda: run(case, "auto"))


def test_a_forward_mode_gradient_is_refused():
    case = raw_case([20])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        run(case | {"v": forward_ad.make_dual(case["v"], case["v"])}, "auto")


@pytest.mark.parametrize("name", ["out", "initial_state", "snapshot_states"])
def test_autograd_notices_that_a_buffer_was_written(backend, name):
    case = served(raw_case([20, 5]))
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * case[name]).sum()
    run(case, backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
