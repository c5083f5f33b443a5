"""The layer benchmark: transformers' Kimi-Linear layer after `tw.accelerate`, and the ops around its KDA.

The rivals are the stock layer, which runs FLA's KDA if it can import it, and FLA's own layer and ops.
"""

import copy
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tilewright.bench import timing
from tilewright.bench.checks import WrongResult, require_close
from tilewright.bench.report import OURS, Measurement, Row, timed
from tilewright.bench.workloads import DIM, make_workload
from tilewright.integrations.accelerate import accelerate
from tilewright.norms.api import rms_norm_gated
from tilewright.runtime.accuracy import relative_error
from tilewright.short_conv.api import causal_conv1d

WIDTH, HEADS, TOKENS, DOCUMENTS = 2304, 32, 8192, 64
CHECKED_TOKENS = 1024
"""The tokens that the float32 layer is run on. It needs gigabytes for each thousand."""
OP_TOLERANCE, LAYER_TOLERANCE = 3e-3, 2e-2


def measure(device: torch.device) -> Iterator[Row]:
    with_fla = all(map(importlib.util.find_spec, ("fla", "einops")))
    yield from measure_ops(device, with_fla)
    if importlib.util.find_spec("transformers"):
        cases = kimi_linear(device, with_fla and importlib.util.find_spec("fla.layers") is not None)
        yield from (part() for part in (cases.prefill, cases.decode, cases.training, cases.packing))


def measure_ops(device: torch.device, with_fla: bool) -> Iterator[Row]:
    """The floor is each input read once and each output written once, at copy bandwidth."""
    bandwidth = timing.copy_bytes_per_us(device)
    x, g, dy = torch.randn(3, 1, TOKENS, HEADS * DIM, dtype=torch.bfloat16, device=device)
    heads, taps, weight = (
        (1, TOKENS, HEADS, DIM),
        torch.randn_like(x[0, :4]).T.contiguous(),
        x[0, 0, :DIM].clone(),
    )
    ops: list[tuple[Callable[..., Any], str, Callable[..., Tensor], Sequence[Tensor]]] = [
        (
            causal_conv1d,
            "fla.modules.causal_conv1d.ops",
            lambda op, x, w: op(x, w, activation="silu")[0],
            (x, taps),
        ),
        (
            rms_norm_gated,
            "fla.modules.norm.fused_norm_gate",
            lambda op, *x: op(*x, None, "sigmoid"),
            (x.view(heads), g.view(heads), weight),
        ),
    ]
    for ours, module, call, inputs in ops:
        rivals = [getattr(importlib.import_module(module), ours.__name__)] if with_fla else []
        want = _passes(functools.partial(call, ours), [x.double() for x in inputs], dy.double())
        calls = [_passes(functools.partial(call, op), inputs, dy) for op in (ours, *rivals)]
        activations = len(inputs) - 1
        for name, moved in (("forward", activations + 1), ("backward", 2 * activations + 1)):
            for got, exact in zip(calls[0][name](), want[name](), strict=True):
                require_close(got, exact, OP_TOLERANCE)
            case = {"op": f"{ours.__name__}, {name}", "floor": moved * x.nbytes / bandwidth}
            results = timed([OURS, "fla"], (timing.device_us(passes[name]) for passes in calls))
            yield Row(table="The ops around KDA", case=case, results=results)


def _passes(op: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor) -> dict[str, Callable[[], Any]]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = op(*leaves)
    backward = functools.partial(torch.autograd.grad, y, leaves, dy.view(y.shape), retain_graph=True)
    return {"forward": lambda: [op(*inputs)], "backward": backward}


def kimi_linear(device: torch.device, with_fla: bool) -> "LayerCases":
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi

    config = kimi.KimiLinearConfig(hidden_size=WIDTH, linear_num_heads=HEADS, linear_head_dim=DIM)
    gates = make_workload(HEADS, [1], "softplus", device)
    with device, torch.no_grad():
        stock = kimi.KimiLinearDeltaAttention(config, layer_idx=0)
        stock.forget_gate.A_log.view(-1).copy_(gates.A_log)
        stock.forget_gate.dt_bias.copy_(gates.dt_bias.view(-1))
        cases = LayerCases(stock, config, "chunk_kimi_delta_attention")
        cases.layers |= {"fla": FlaLayer(stock)} if with_fla else {}
    return cases


class LayerCases:
    def __init__(self, stock: Any, config: Any, stock_kernel: str) -> None:
        """`stock_kernel` names the function that the layer calls for a prefill."""
        self.config, module = config, inspect.getmodule(stock)
        self.x, self.dy = torch.randn(2, 1, TOKENS, config.hidden_size, dtype=torch.bfloat16)
        self.layers = {OURS: accelerate(copy.deepcopy(stock.bfloat16())), "stock": stock}
        self.exact = copy.deepcopy(stock).float()
        # The float32 layer keeps to transformers' own PyTorch code, since FLA would multiply in TF32.
        eager = inspect.unwrap(getattr(module, stock_kernel))
        self.exact.forward = mock.patch.object(module, stock_kernel, eager)(self.exact.forward)

    @torch.no_grad()
    def prefill(self) -> Row:
        """Its floor is the time of the layer's projections."""
        head, results = self.x[:, :CHECKED_TOKENS], {}
        want = self.exact(head.float())
        for name, layer in self.layers.items():
            error = relative_error(layer(self.x)[:, :CHECKED_TOKENS], want)
            if error > LAYER_TOLERANCE:
                raise WrongResult(f"the layer of {name} errs by {error:.1e}")
            us = timing.device_us(functools.partial(layer, self.x))
            results[name] = Measurement(us=us, errors={"output": error})
        linears = [x for x in self.exact.modules() if isinstance(x, nn.Linear)]
        operands = [(self.x.new_empty(TOKENS, x.in_features).normal_(), x.weight.bfloat16()) for x in linears]
        operands = [(self.x[0] if x.shape[1] == self.x.shape[2] else x, weight) for x, weight in operands]
        projections = timing.device_us(lambda: [x @ weight.T for x, weight in operands])
        return Row(
            table="Prefill", case={"tokens": TOKENS, "projections alone": projections}, results=results
        )

    @torch.no_grad()
    def decode(self) -> Row:
        from transformers import DynamicCache

        steps, token = [], self.x[:, 64:65].clone()
        for name in (OURS, "stock"):
            self.layers[name](self.x[:, :64], cache := DynamicCache(config=self.config))
            steps.append(functools.partial(self.layers[name], token, cache))
        require_close(steps[0](), steps[1](), LAYER_TOLERANCE)
        results = timed([OURS, "stock"], timing.eager_us(steps))
        return Row(table="One eager decode step, by the wall clock", case={"batch": 1}, results=results)

    def training(self) -> Row:
        head = slice(CHECKED_TOKENS)
        want = _step(self.exact, self.x[:, head].float(), self.dy[:, head].float())()
        results = {}
        for name in self.layers.keys() - {"stock"}:
            step = _step(self.layers[name], self.x, self.dy)
            step()  # a peer that autotunes keeps the choice that it made on its first call
            got = _step(self.layers[name], self.x[:, head], self.dy[:, head])()
            errors = {"input gradient": require_close(got[0], want[0], LAYER_TOLERANCE)}
            us, figures = timing.device_us(step), {"peak_mib": timing.peak_mib(step)}
            results[name] = Measurement(us=us, errors=errors, figures=figures)
        return Row(
            table="Forward and backward", case={"tokens": TOKENS}, results={OURS: results[OURS]} | results
        )

    def packing(self) -> Row:
        """The documents have random lengths. Both batches go through one compiled graph."""
        layer = self.layers[OURS]
        compiled = torch.compile(layer, fullgraph=True, dynamic=True)
        cuts = torch.randperm(TOKENS - 1, generator=torch.Generator().manual_seed(0))[: DOCUMENTS - 1] + 1
        steps = []
        for boundaries in ([0, *sorted(cuts.tolist()), TOKENS], [0, TOKENS]):
            cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device=self.x.device)
            steps.append(_step(compiled, self.x, self.dy, cu_seq_lens_q=cu_seqlens))
            last = slice(boundaries[-2], TOKENS)
            with torch.compiler.set_stance("fail_on_recompile" if len(steps) > 1 else "default"):
                got = steps[-1]()[0][:, last]
            require_close(got, _step(layer, self.x[:, last], self.dy[:, last])()[0], LAYER_TOLERANCE)
        results = timed([OURS, "one document"], map(timing.device_us, steps))
        return Row(
            table="Forward and backward, packed and compiled", case={"documents": DOCUMENTS}, results=results
        )


class FlaLayer(nn.Module):
    """FLA's own layer, with the weights of transformers' one."""

    def __init__(self, stock: Any) -> None:
        from fla.layers.kda import KimiDeltaAttention

        super().__init__()
        self.layer = KimiDeltaAttention(
            WIDTH, num_heads=HEADS, norm_eps=stock.o_norm.variance_epsilon
        ).bfloat16()
        weights = {name.removeprefix("forget_gate."): x for name, x in stock.state_dict().items()}
        weights = {
            name.replace("_a_proj", "_proj.0").replace("_b_proj", "_proj.1"): x for name, x in weights.items()
        }
        weights |= {
            f"{x}_conv1d.weight": y for x, y in zip("qkv", weights.pop("conv1d.weight").chunk(3), strict=True)
        }
        self.layer.g_proj[1].bias = None
        self.layer.load_state_dict(weights | {"A_log": weights["A_log"].flatten()})

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


def _step(layer: Any, x: Tensor, dy: Tensor, **keywords: Any) -> Callable[[], tuple[Tensor, ...]]:
    """Makes a call that returns the gradients of x and of every parameter."""
    leaves = [x.detach().requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(leaves[0], **keywords), leaves, dy)
