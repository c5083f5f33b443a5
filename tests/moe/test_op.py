"""`tw.moe` behaves as a PyTorch op, and refuses bad arguments by name."""

import pytest
import torch

import tilewright as tw
from tests.support.cases import DEVICE, assert_passes_opcheck
from tests.support.experts import assert_right, moe_case, oracle, routed
from tilewright.bench.moe.workloads import gpt_oss


def small(tokens=3, format="mxfp4", dtype=torch.bfloat16):
    return moe_case(routed(tokens, 2, -1, 3), 3, (32, 32), format, dtype)


@pytest.mark.parametrize("format", ["plain", "mxfp4"])
def test_opcheck_passes(format):
    case = small(format=format)
    assert_passes_opcheck(lambda: tw.moe(**case))


def test_a_compiled_call_is_one_graph_for_any_length():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: tw.moe(**x, activation=gpt_oss), fullgraph=True, backend="aot_eager")
    for tokens, stance in ((4, "default"), (5, "default"), (7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(small(tokens)), tw.moe(**small(tokens), activation=gpt_oss))


@pytest.mark.parametrize("format", ["plain", "int4:32"])
def test_gradients_are_right(format):
    case = small(5, format, torch.float64)
    leaves = [x.requires_grad_() for x in case.values() if torch.is_tensor(x) and x.is_floating_point()]
    got, want = (torch.autograd.grad(y.square().sum(), leaves) for y in (tw.moe(**case), oracle(case)))
    torch.testing.assert_close(got, want)


def test_autocast_takes_a_float32_model():
    case = small(format="plain", dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        got = tw.moe(**case)
    assert got.dtype == torch.bfloat16
    assert_right(case, got, 1e-2)


def test_meta_tensors_give_shapes():
    out = tw.moe(**{name: x.to("meta") for name, x in small().items()})
    assert (out.shape, out.dtype, out.is_meta) == ((3, 32), torch.bfloat16, True)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[None], ValueError, r"x must have shape \[T, H\]"),
        ("x", lambda x: tw.quantize(x, "int8"), ValueError, "plain tensor or MXFP4, got int8"),
        ("gate_up", lambda x: x[:, 1:], ValueError, r"gate_up must have shape \[E, 2 I, H\]"),
        ("gate_up", lambda x: x.dequantize(), TypeError, "gate_up must have x's dtype"),
        ("down", lambda x: x[1:], ValueError, r"down must have shape \[E, H, I\]"),
        ("expert_ids", lambda x: x[1:], ValueError, "with x's T = 3"),
        ("expert_ids", lambda x: x.float(), TypeError, "expert_ids"),
        ("expert_weights", lambda x: x[:, :1], ValueError, "expert_weights must have shape"),
        ("expert_weights", lambda x: x.tolist(), TypeError, "expert_weights must be a torch.Tensor"),
        ("down_bias", lambda x: x[0], ValueError, "down_bias must have shape"),
        ("activation", lambda _: torch.mul, TypeError, "must be made with @tw.epilogue"),
        ("activation", lambda _: tw.epilogue(lambda x: x), TypeError, "must take gate and up"),
    ],
)
def test_bad_arguments_are_named(name, change, error, message):
    case = small()
    with pytest.raises(error, match=message):
        tw.moe(**case | {name: change(case.get(name))})
