"""KDA behaves as a PyTorch op."""

import pytest
import torch
from cases import assert_identical, raw_case, run
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw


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


@pytest.mark.parametrize("history", [False, True])
def test_opcheck_passes(history):
    assert_passes_opcheck(lambda: run(raw_case([20, 5]), "auto", return_intermediate_states=history))


def test_a_compiled_call_is_one_graph_for_any_length():
    def layer(case):
        out, state = tw.chunk_kda(**case, output_final_state=True)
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


@pytest.mark.parametrize("name", ["q", "A_log", "initial_state"])
def test_a_gradient_is_refused_but_the_forward_pass_runs(name):
    case = raw_case([20])
    want = run(case, "auto")
    case[name].requires_grad_()
    out, state = run(case, "auto")
    assert_identical((out, state), want)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()
