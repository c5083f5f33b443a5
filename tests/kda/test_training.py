"""KDA inside a training step: autocast, checkpointing, the compiler, a tiny model and the benchmark."""

import copy
import json
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.kda.test_gradients import differentiate
from tests.support.cases import DEVICE, assert_identical, raw_case
from tilewright.bench import peers, training, workloads
from tilewright.cli import main


def layer(case):
    return tw.chunk_kda(**case, output_final_state=True)


def test_autocast_changes_no_bit_of_the_gradients():
    case = raw_case([70, 5])
    with torch.autocast(DEVICE, torch.bfloat16):
        got = differentiate(layer, case)
    assert_identical(got.values(), differentiate(layer, case).values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit_of_the_gradients(reentrant):
    case = raw_case([70, 5])

    def output(k):
        return layer(case | {"k": k})[0]

    k, copied = (case["k"].clone().requires_grad_() for _ in range(2))
    checkpoint(output, k, use_reentrant=reentrant).square().sum().backward()
    output(copied).square().sum().backward()
    assert torch.equal(k.grad, copied.grad)


def test_a_compiled_step_is_one_graph_for_any_length():
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    # The second makes the shapes dynamic.
    for lengths, stance in (([20, 5], "default"), ([7, 70, 3], "default"), ([9] * 5, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got = differentiate(compiled, raw_case(lengths))
        assert_identical(got.values(), differentiate(layer, raw_case(lengths)).values())


def test_the_forward_pass_keeps_nothing_but_its_inputs():
    case, saved = raw_case([70]), []
    case["q"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(case)
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in case.values() if torch.is_tensor(x)}


def tiny_kimi_linear():
    """One KDA layer, with a steep head and a slow one."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    layers = {"layer_types": ["linear_attention"], "mlp_layer_types": ["dense"]}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.KimiLinearConfig(
        linear_num_heads=2, linear_head_dim=16, **sizes, **layers, **tokens
    )
    torch.manual_seed(0)
    model = transformers.KimiLinearForCausalLM(config)
    gate = model.model.layers[0].self_attn.forget_gate
    gate.A_log.data.view(-1).copy_(torch.tensor([math.log(201), math.log(0.22)]))
    gate.dt_bias.data.normal_(-4, 3)
    return model.to(DEVICE)


def with_exact_softplus(model):
    """The stock gate rounds `1 + exp(g)`. Over 200 steps, that alone moves the loss by 0.03."""
    gate = model.model.layers[0].self_attn.forget_gate

    def forward(x):
        g = (gate.f_b_proj(gate.f_a_proj(x)) + gate.dt_bias).unflatten(-1, (gate.num_heads, -1))
        return -gate.A_log.exp() * torch.nn.functional.softplus(g)

    gate.forward = forward
    return model


def train(model, steps, rows=1, packed=False):
    """Each row repeats six tokens: further back than the short convolution sees."""
    optimizer, generator = torch.optim.AdamW(model.parameters(), 3e-3), torch.Generator().manual_seed(0)
    losses = []
    for _ in range(steps):
        tokens = torch.randint(3, 16, (rows, 6), generator=generator).repeat(1, 10 // rows).to(DEVICE)
        batch = {"input_ids": tokens, "labels": tokens}
        if packed:
            positions = torch.arange(tokens.shape[1], device=DEVICE).repeat(1, rows)
            labels = tokens.view(1, -1).masked_fill(positions == 0, -100)
            batch = {"input_ids": tokens.view(1, -1), "labels": labels, "position_ids": positions}
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("documents", [1, 2])
def test_an_accelerated_kimi_linear_follows_the_stock_models_loss_curve(documents):
    """Where the stock model gets a batch of rows, the accelerated one gets them packed."""
    stock = tiny_kimi_linear()
    got = train(tw.accelerate(copy.deepcopy(stock)), 200, documents, packed=documents > 1)
    want = train(with_exact_softplus(stock), 200, documents)
    assert want[-20:].mean() < 0.8 * want[:20].mean()
    assert (got - want).abs().max() <= 0.1 * want[-20:].std()  # of the noise from batch to batch


@pytest.fixture
def short_shapes(monkeypatch):
    monkeypatch.setitem(workloads.SHAPES, "h32_1x2048", (8, [70, 30]))
    monkeypatch.setitem(workloads.GDN_SHAPES, "h32_1x2048", (4, 8, [70, 30]))


@pytest.mark.parametrize("gate", ["softplus", "per_head"])
def test_the_benchmark_checks_every_gradient_and_times_the_step(tmp_path, capsys, short_shapes, gate):
    choices = ["--shapes", "h32_1x2048", "--gates", gate, "--peers"]
    assert main(["bench", "kda", "--train", *choices, "--output", str(tmp_path)]) == 0
    assert "| h32_1x2048" in capsys.readouterr().out
    [row] = json.loads((tmp_path / "training.json").read_text())["rows"]
    assert row["results"]["tilewright"]["us"] > 0
    assert [0 < error <= 1.5e-2 for error in row["results"]["tilewright"]["errors"].values()] == [True] * 8


def test_only_the_training_benchmark_takes_a_gate_for_each_head(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "kda", "--gates", "per_head"])
    assert "needs --train" in capsys.readouterr().err


def test_the_benchmark_does_not_time_a_wrong_gradient(monkeypatch, short_shapes):
    bind = peers.tilewright

    def doubling(workload, backend):
        return lambda: [x * (1 if backend == "torch" else 2) for x in bind(workload, backend)()]

    monkeypatch.setattr(peers, "tilewright", doubling)
    report = training.run_benchmark(["h32_1x2048"], ["softplus"], [], "auto", print)
    assert report.rows[0].results["tilewright"].us is None
    assert "wrong" in report.to_markdown()
