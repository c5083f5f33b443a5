"""`linear` behaves as a PyTorch op."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tests.support.cases import assert_passes_opcheck
from tests.support.products import FORMATS, assert_close, make_weight, normal


@tw.epilogue
def gated(acc, gate, size):
    return tw.ops.silu(acc) * gate * size, tw.ops.snake(acc, gate)


@pytest.mark.parametrize("format", ["plain", "mxfp4"])
def test_opcheck_passes(format):
    x, weight = normal(3, 128).requires_grad_(), make_weight(8, 128, format)
    assert_passes_opcheck(
        lambda: tw.linear(x, weight, normal(8), epilogue=gated.bind(gate=normal(3, 8), size=2))
    )


def test_a_compiled_call_is_one_graph_for_any_length():
    layer = tw.QuantizedLinear.from_weight(make_weight(8, 128, "int4"), normal(8)).requires_grad_(False)

    def block(x, gate):
        return tw.linear(x, layer.weight, epilogue=gated.bind(gate=gate, size=2.0))[0] + layer(x)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for m, stance in ((3, "default"), (5, "default"), (7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(normal(m, 128), normal(m, 8)), block(normal(m, 128), normal(m, 8)))


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_are_right(format):
    weight = make_weight(4, 128, format, torch.float64)
    x, bias, gate = (normal(*shape, dtype=torch.float64) for shape in ((2, 128), (4,), (2, 1)))
    leaves = [leaf.requires_grad_() for leaf in (x, bias, gate, *[weight] * (format == "plain"))]

    def call(x, bias, gate, weight=weight):
        return tw.linear(x, weight, bias, epilogue=gated.bind(gate=gate, size=2))

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm):
            self.dtypes.append(args[-1].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_gradient_through_a_quantised_weight_is_one_bf16_product(format, dtype):
    x, bias = normal(3, 3, 128, dtype=dtype).requires_grad_(), normal(72, dtype=dtype).requires_grad_()
    weight, upstream = make_weight(72, 128, format), normal(3, 3, 72).to(dtype)
    out = tw.linear(x, weight, bias)
    with Products() as products:
        out.backward(upstream)
    assert products.dtypes == [torch.bfloat16]
    assert_close(x.grad, upstream.double() @ weight.dequantize(torch.float64))
    assert_close(bias.grad, upstream.double().sum((0, 1)))


def test_without_an_epilogue_first_and_second_derivatives_are_right_and_compile():
    weight = make_weight(4, 128, "int4", torch.float64)
    leaves = [normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 128), (2, 1))]

    def call(x, bias):
        return tw.linear(x, weight, bias).square()

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves).sum(), leaves) for f in (compiled, call)))


def test_meta_tensors_give_shapes():
    out = tw.linear(normal(2, 3, 128).to("meta"), make_weight(8, 128, "mxfp4").to("meta"))
    assert (out.shape, out.dtype, out.is_meta) == ((2, 3, 8), torch.bfloat16, True)
