"""`tw.accelerate` on tiny models with random weights and real gate magnitudes, against the stock ones."""

import copy
import functools
import io

import pytest
import torch

import tilewright as tw
from tests.support.cases import DEVICE
from tests.support.models import (
    BUILDERS,
    PROJECTIONS,
    TOLERANCE,
    first_layer,
    kimi_linear,
    olmo_hybrid,
    ops_of,
    prompt,
    qwen3_5,
    stock_model,
    transformers,
)
from tests.support.products import normal
from tilewright.runtime.accuracy import relative_error

pytestmark = pytest.mark.transformers


@pytest.fixture(params=BUILDERS)
def models(request):
    stock = stock_model(request.param)
    return stock, tw.accelerate(copy.deepcopy(stock))


@pytest.fixture
def kernel_calls(monkeypatch):
    """Whether each call that reached Tilewright was a decode."""
    from tilewright.kda import dispatch

    calls, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *args: calls.append(args[1].recurrent) or run(*args))
    return calls


@torch.no_grad()
def test_logits_are_the_stock_models_and_only_this_model_changes(models, kernel_calls):
    stock, ours = models
    want = stock(prompt(2, 75)).logits
    assert not kernel_calls
    assert relative_error(ours(prompt(2, 75)).logits, want) <= TOLERANCE
    assert kernel_calls == [False, False]
    assert ours.state_dict().keys() == stock.state_dict().keys()


def test_generation_with_a_cache_and_left_padding_is_the_stock_models(models, kernel_calls):
    tokens = prompt(2, 40)
    tokens[0, :7] = 0
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    want, got = (model.generate(tokens, attention_mask=(tokens != 0).long(), **options) for model in models)
    assert torch.equal(got.sequences, want.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(want.logits)) <= TOLERANCE
    assert kernel_calls == [False] * 2 + [True] * 10


@torch.no_grad()
def test_a_prefill_continues_from_a_cache(models):
    stock, ours = models
    tokens = prompt(1, 75)
    cache = ours(tokens[:, :50], use_cache=True).past_key_values
    assert (
        relative_error(ours(tokens[:, 50:], past_key_values=cache).logits, stock(tokens).logits[:, 50:])
        <= TOLERANCE
    )


@torch.no_grad()
@pytest.mark.parametrize("build", PROJECTIONS)
def test_in_bf16_the_error_is_like_the_stock_models(build):
    stock = stock_model(build).bfloat16()
    want = copy.deepcopy(stock).float()(prompt(2, 200)).logits
    ours = tw.accelerate(copy.deepcopy(stock))
    assert relative_error(ours(prompt(2, 200)).logits, want) <= 1.25 * relative_error(
        stock(prompt(2, 200)).logits, want
    )


def test_gradients_are_the_stock_models(kernel_calls):
    stock = stock_model()
    ours = tw.accelerate(copy.deepcopy(stock))
    for model in (stock, ours):  # with the cache that a model makes by default
        model(prompt(2, 20), labels=prompt(2, 20)).loss.backward()
    assert kernel_calls == [False, False]
    for got, want in zip(ours.parameters(), stock.parameters(), strict=True):
        assert relative_error(got.grad, want.grad) <= TOLERANCE


def test_each_models_layer_has_the_stock_gradients(models):
    x, dy = normal(2, 2, 20, 128, dtype=torch.float32)
    layers = map(first_layer, models)
    gradients = (torch.autograd.grad(y(x.requires_grad_()), [x, *y.parameters()], dy) for y in layers)
    for want, got in zip(*gradients, strict=True):
        assert relative_error(got, want) <= TOLERANCE


def test_beam_search_is_the_stock_models(models):
    want, got = (x.generate(prompt(2, 9), max_new_tokens=5, num_beams=3, do_sample=False) for x in models)
    assert torch.equal(got, want)


def cached_tensors(cache):
    for entry in cache.layers[::2]:
        yield from (entry.conv_states[0], entry.recurrent_states[0])
        yield getattr(entry, "cumulative_length_linear", torch.tensor(0))[None]
        yield from getattr(entry, "recurrent_states_history", {0: []})[0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("build", PROJECTIONS)
def test_the_cache_holds_what_the_stock_models_does_after_every_call(build, mode, recording):
    stock = stock_model(build)
    models = stock, tw.accelerate(copy.deepcopy(stock))
    caches = [transformers.DynamicCache(config=stock.config) for _ in models]
    keeps_states = hasattr(caches[0], "get_recurrent_states_to_keep")
    for cache in caches * recording:
        cache.activate_past_recording(**{"recurrent_states_to_keep": 2} if keeps_states else {})
    # In a cache that records, older releases' own decode step goes unrecorded.
    for tokens in prompt(2, 30).split(
        [2, 20, 3, 5] if recording and not keeps_states else [2, 1, 20, 1, 6], 1
    ):
        with mode():
            want, got = (x(tokens, past_key_values=y).logits for x, y in zip(models, caches, strict=True))
        assert relative_error(got, want) <= TOLERANCE
        for theirs, ours in zip(*map(cached_tensors, caches), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert relative_error(ours, theirs) <= TOLERANCE


@torch.no_grad()
@pytest.mark.parametrize("build", PROJECTIONS)
def test_a_compiled_decode_step_updates_the_cache(build):
    torch.compiler.reset()
    model, x = tw.accelerate(stock_model(build)), normal(2, 9, 128, dtype=torch.float32)
    layer, cache = first_layer(model), transformers.DynamicCache(config=model.config)
    layer(x[:, :6], cache)
    step = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got = torch.cat([step(token, cache) for token in x[:, 6:].split(1, 1)], 1)
    assert relative_error(got, layer(x)[:, 6:]) <= TOLERANCE


@torch.no_grad()
@pytest.mark.parametrize(("build", "convolutions"), [(kimi_linear, 1), (qwen3_5, 1), (olmo_hybrid, 2)])
def test_nothing_but_views_lies_between_the_projections_and_the_ops(build, convolutions):
    layer = first_layer(tw.accelerate(stock_model(build))).bfloat16()
    x = normal(2, 9, 128)
    work = [
        op.__name__ for op in ops_of(lambda: layer(x)) if not (op.is_view or "_unsafe_view" in op.__name__)
    ]
    assert [name.split(".")[0] for name in work if name != "mm.default"] == [
        *["causal_conv1d"] * convolutions,
        "kda",
        "rms_norm_gated",
    ]


class Adapted(torch.nn.Module):
    """A projection with a low-rank adapter, as PEFT makes one."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, torch.nn.Parameter(normal(base.in_features, 2, dtype=torch.float32) / 9)
        self.up = torch.nn.Parameter(normal(2, base.out_features, dtype=torch.float32))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def halved(base):
    return type("Halved", (base,), {"forward": lambda *args: base.forward(*args) / 2})


def halve_output(module, args, output):
    return output / 2


@pytest.mark.parametrize(
    ("build", "name"),
    [
        *(
            (kimi_linear, x)
            for x in ("k_proj", "b_proj", "forget_gate", "forget_gate.f_b_proj", "g_a_proj", "o_norm")
        ),
        *((qwen3_5, x) for x in ("in_proj_qkv", "in_proj_a", "norm")),
    ],
)
@pytest.mark.parametrize("change", ["hook", "adapter", "forward"])
@torch.no_grad()
def test_a_submodule_that_is_changed_later_still_takes_effect(build, name, change):
    stock = stock_model(build)
    ours, before = tw.accelerate(copy.deepcopy(stock)), stock(prompt(1, 20)).logits
    for model in (stock, ours):
        layer = first_layer(model)
        module = layer.get_submodule(name)
        if change == "hook":
            module.register_forward_hook(halve_output)
        elif change == "forward":
            module.forward = functools.partial(lambda forward, *args: forward(*args) / 2, module.forward)
        elif isinstance(module, torch.nn.Linear):
            layer.set_submodule(name, Adapted(module))
        else:
            module.__class__ = halved(type(module))
    want = stock(prompt(1, 20)).logits
    assert relative_error(want, before) > 2 * TOLERANCE
    assert relative_error(ours(prompt(1, 20)).logits, want) <= TOLERANCE


@torch.no_grad()
def test_quantised_projections_keep_working():
    stock = stock_model()
    for name in ("q_proj", "v_proj", "o_proj"):
        layer = stock.model.layers[0].self_attn
        setattr(layer, name, tw.QuantizedLinear.from_linear(getattr(layer, name), "int8"))
    assert (
        relative_error(tw.accelerate(copy.deepcopy(stock))(prompt(1, 20)).logits, stock(prompt(1, 20)).logits)
        <= TOLERANCE
    )


@torch.no_grad()
@pytest.mark.parametrize("change", ["activation", "member"])
def test_an_unexpected_layer_keeps_its_stock_forward_and_its_model_takes_no_packed_batch(
    change, kernel_calls
):
    model = stock_model()
    layer = model.model.layers[0].self_attn
    if change == "activation":
        layer.activation = "gelu"
    else:
        del layer.b_proj
        layer.b_proj = lambda x: x[..., :2]
    want = model(prompt(1, 20)).logits
    with pytest.warns(UserWarning, match=r"keeps its stock forward, since .*(gelu|b_proj)"):
        tw.accelerate(model)
    assert relative_error(model(prompt(1, 20)).logits, want) <= TOLERANCE
    assert len(kernel_calls) == 1
    with pytest.raises(ValueError, match="keeps its stock forward"):
        model(prompt(1, 20), position_ids=torch.arange(20, device=DEVICE)[None] % 10, use_cache=False)


@torch.no_grad()
def test_a_model_as_release_0_1_0_pickled_it_still_runs(kernel_calls):
    from tilewright.integrations.transformers import _forward, _refuse_leaks

    model = stock_model()
    want = model(prompt(1, 20)[:, 10:]).logits
    for layer in model.model.layers[::2]:
        layer.self_attn.forward = functools.partial(_forward, layer.self_attn)
    model.model.register_forward_pre_hook(_refuse_leaks, with_kwargs=True)
    got = model(
        prompt(1, 20), position_ids=torch.arange(20, device=DEVICE)[None] % 10, use_cache=False
    ).logits
    assert relative_error(got[:, 10:], want) <= TOLERANCE
    assert len(kernel_calls) == 2


@torch.no_grad()
def test_copies_and_pickles_stay_accelerated_with_weights_of_their_own(kernel_calls):
    ours = tw.accelerate(tw.accelerate(stock_model()))
    want = ours(prompt(1, 20)).logits
    torch.save(ours, file := io.BytesIO())
    copies = [copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for parameter in ours.parameters():
        parameter.zero_()
    assert all(torch.equal(model(prompt(1, 20)).logits, want) for model in copies)
    assert len(kernel_calls) == 6


@torch.no_grad()
@pytest.mark.parametrize("build", [kimi_linear, olmo_hybrid])
def test_a_model_with_offloaded_layers_keeps_its_hooks(build, kernel_calls):
    model = stock_model(build)
    want = model(prompt(1, 20)).logits
    tw.accelerate(pytest.importorskip("accelerate").cpu_offload(model, torch.device(DEVICE)))
    assert relative_error(model(prompt(1, 20)).logits, want) <= TOLERANCE
    assert len(kernel_calls) == 2


@torch.no_grad()
@pytest.mark.parametrize("build", PROJECTIONS)
def test_an_accelerated_model_compiles_to_one_graph(build, kernel_calls):
    torch.compiler.reset()
    model = tw.accelerate(stock_model(build))
    call = {
        "input_ids": prompt(1, 20),
        "position_ids": torch.arange(20, device=DEVICE)[None],
        "use_cache": False,
    }
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(**call).logits, model(**call).logits) <= TOLERANCE
    assert len(kernel_calls) == 4


def test_an_unknown_model_gets_a_clear_message():
    with pytest.raises(ValueError, match="Linear has no layer that Tilewright knows, and is unchanged"):
        tw.accelerate(torch.nn.Linear(2, 2))
