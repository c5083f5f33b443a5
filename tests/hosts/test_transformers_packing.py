"""Packed batches after `tw.accelerate`: each document is as if alone, or the batch is refused."""

import copy

import pytest
import torch
import torch.distributed as dist

import tilewright as tw
from tests.support.cases import DEVICE
from tests.support.models import (
    BUILDERS,
    TOLERANCE,
    glm5_next,
    kimi_linear,
    ops_of,
    prompt,
    qwen3_5,
    qwen3_next,
    stock_model,
    transformers,
)
from tilewright.runtime.accuracy import relative_error

pytestmark = pytest.mark.transformers

LENGTHS = (30, 1, 1, 43)
GLM_MAKES_ITS_OWN_MASK = not hasattr(transformers.masking_utils, "create_compression_mask")


def packed(*lengths):
    """A batch that says where its documents start in every way that there is."""
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": row.tolist()} for row in prompt(sum(lengths)).split(lengths)])
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    sees = (batch["seq_idx"] == batch["seq_idx"].T).tril()[None, None]
    additive = torch.where(sees, 0, torch.finfo(torch.float32).min)
    ones = torch.ones_like(batch["input_ids"])
    return batch | {
        "cu_seqlens": batch["cu_seq_lens_q"].cpu(),
        "sees": sees,
        "additive": additive,
        "ones": ones,
    }


def pick(batch, *names):
    masks = dict.fromkeys(["sees", "additive", "ones"], "attention_mask")
    return {masks.get(name, name): batch[name] for name in ("input_ids", *names)} | {"use_cache": False}


def alone(model, batch, lengths):
    return torch.cat([model(row).logits for row in batch["input_ids"].split(lengths, dim=1)], dim=1)


@torch.no_grad()
@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize(
    "names",
    [
        ("position_ids",),
        ("cu_seq_lens_q",),
        ("cu_seqlens",),
        ("seq_idx",),
        ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
        ("position_ids", "additive"),
        ("sees",),
    ],
    ids="+".join,
)
def test_documents_stay_apart_however_the_batch_marks_them(build, names):
    stock, batch = stock_model(build), packed(*LENGTHS)
    want, call = alone(stock, batch, LENGTHS), pick(batch, *names)
    if build is glm5_next and (GLM_MAKES_ITS_OWN_MASK or "attention_mask" in call):
        with pytest.raises(ValueError, match="documents would leak"):
            tw.accelerate(stock)(**call)
    else:
        assert relative_error(tw.accelerate(stock)(**call).logits, want) <= TOLERANCE


def positions_with_an_image(text, rows):
    """Qwen3.5's positions, where each document's tokens 3 to 8 are an image of 2 by 3 patches."""
    patch = text - 3
    image = 3 + torch.stack([0 * patch, patch // 3, patch % 3])
    return torch.cat([text[None], torch.where(patch < 0, text, torch.where(patch < 6, image, text - 3))])[
        -rows:
    ]


@torch.no_grad()
@pytest.mark.parametrize("stated", [(), ("cu_seq_lens_q",)], ids=["implied", "stated"])
@pytest.mark.parametrize("rows", [3, 4])
def test_positions_with_rows_for_images_mark_documents_too(rows, stated):
    stock, batch = stock_model(qwen3_5), packed(*LENGTHS)
    positions = positions_with_an_image(batch["position_ids"], rows)
    documents = zip(batch["input_ids"].split(LENGTHS, 1), positions.split(LENGTHS, 2), strict=True)
    want = torch.cat([stock(x, position_ids=y).logits for x, y in documents], dim=1)
    got = tw.accelerate(stock)(**pick(batch, *stated), position_ids=positions).logits
    assert relative_error(got, want) <= TOLERANCE


@torch.no_grad()
def test_positions_that_run_on_do_not_undo_stated_boundaries():
    stock, batch = stock_model(), packed(*LENGTHS)
    want, positions = alone(stock, batch, LENGTHS), torch.arange(75, device=DEVICE)[None]
    got = tw.accelerate(stock)(**pick(batch, "cu_seq_lens_q"), position_ids=positions).logits
    assert relative_error(got, want) <= TOLERANCE


@torch.no_grad()
@pytest.mark.parametrize("name", ["position_ids", "seq_idx", "sees"])
@pytest.mark.parametrize("build", [kimi_linear, qwen3_next, qwen3_5])
def test_each_row_can_have_documents_of_its_own(build, name):
    stock, rows = (
        stock_model(build),
        {(30, 45): packed(30, 45), (75,): packed(75), (1, 4, 70): packed(1, 4, 70)},
    )
    want = torch.cat([alone(stock, batch, lengths) for lengths, batch in rows.items()])
    batch = {key: torch.cat([row[key] for row in rows.values()]) for key in ("input_ids", name)}
    assert relative_error(tw.accelerate(stock)(**pick(batch, name)).logits, want) <= TOLERANCE


@torch.no_grad()
def test_boundaries_that_cover_one_row_of_several_are_refused():
    with pytest.raises(ValueError, match="rows laid end to end"):
        tw.accelerate(stock_model())(
            prompt(2, 75), cu_seq_lens_q=packed(30, 45)["cu_seq_lens_q"], use_cache=False
        )


@torch.no_grad()
@pytest.mark.parametrize("names", [("position_ids",), ("position_ids", "cu_seq_lens_q")], ids="+".join)
def test_padding_after_the_last_document_is_ignored(names):
    stock, batch = stock_model(), packed(30, 45)
    want = alone(stock, batch, (30, 45))
    batch |= {name: torch.nn.functional.pad(batch[name], (0, 9)) for name in ("input_ids", "position_ids")}
    got = tw.accelerate(stock)(**pick(batch, *names)).logits
    assert relative_error(got[:, :75], want) <= TOLERANCE
    assert got.isfinite().all()


@torch.no_grad()
def test_under_a_prepared_mask_the_cache_gets_the_last_documents_states():
    stock, batch = stock_model(), packed(30, 45)
    caches = [transformers.DynamicCache(config=stock.config) for _ in range(2)]
    stock(batch["input_ids"][:, 30:], past_key_values=caches[0])
    tw.accelerate(stock)(
        **pick(batch, "position_ids", "sees") | {"use_cache": True}, past_key_values=caches[1]
    )
    want, got = (cache.layers[2] for cache in caches)
    assert relative_error(got.conv_states[0], want.conv_states[0]) <= TOLERANCE
    assert relative_error(got.recurrent_states[0], want.recurrent_states[0]) <= TOLERANCE
    with pytest.raises(ValueError, match="cannot continue from a cache"):
        stock(**pick(batch, "position_ids", "sees"), past_key_values=caches[1])


@torch.no_grad()
@pytest.mark.parametrize("name", ["position_ids", "cu_seq_lens_q"])
def test_a_batch_whose_attention_would_leak_is_refused(name):
    model, batch = tw.accelerate(stock_model()), packed(30, 45)
    with pytest.raises(ValueError, match="would leak into each other: pass no attention_mask"):
        model(**pick(batch, name, "ones"))
    with pytest.raises(ValueError, match="would leak into each other: it needs use_cache=False"):
        model(**pick(batch, name) | {"use_cache": None})


@torch.no_grad()
def test_64_documents_take_the_same_ops_as_one():
    model, batches = (
        tw.accelerate(stock_model()),
        [pick(packed(*x), "cu_seq_lens_q") for x in ([128], [2] * 64)],
    )
    layer, x = model.model.layers[0].self_attn, torch.ones(1, 128, 128, device=DEVICE)
    one, many = (ops_of(lambda batch=batch: layer(x, **batch)) for batch in batches)
    assert one == many


def gradients(model, call, labels):
    loss = model(**call, labels=labels).loss
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("name", ["position_ids", "cu_seq_lens_q"])
def test_a_compiled_step_is_one_graph_for_any_documents(name):
    torch.compiler.reset()
    model = tw.accelerate(stock_model())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for n, lengths in enumerate([(30, 10), (1, 2, 3, 34), (8,) * 5]):
        call = pick(batch := packed(*lengths), name)
        if name == "cu_seq_lens_q":
            torch._dynamo.mark_dynamic(call[name], 0)
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            got = gradients(compiled, call, batch["labels"])
        for a, b in zip(got, gradients(model, call, batch["labels"]), strict=True):
            assert relative_error(a, b) <= TOLERANCE


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("build", [kimi_linear, qwen3_next])
def test_gradients_are_those_of_the_documents_alone(build, checkpointing):
    stock, batch = stock_model(build).train(), packed(*LENGTHS)
    ours = tw.accelerate(copy.deepcopy(stock))
    if checkpointing:
        ours.gradient_checkpointing_enable()
    alone(stock, batch, LENGTHS).square().mean().backward()
    ours(
        batch["input_ids"], position_ids=batch["position_ids"], use_cache=checkpointing
    ).logits.square().mean().backward()
    for got, want in zip(ours.parameters(), stock.parameters(), strict=True):
        assert relative_error(got.grad, want.grad) <= TOLERANCE


RANKS_LENGTHS = [(10, 14), (5, 1, 18)]


def sharded_gradients(group, units):
    from torch.distributed.fsdp import fully_shard

    mesh, model = dist.DeviceMesh.from_group(group, "cpu"), tw.accelerate(stock_model().cpu())
    for name, module in reversed(list(model.named_modules())):
        if name.endswith(units) or not name:
            fully_shard(module, mesh=mesh)
    batch = pick(packed(*RANKS_LENGTHS[dist.get_rank(group)]), "position_ids", "cu_seq_lens_q")
    batch = {name: x.cpu() if torch.is_tensor(x) else x for name, x in batch.items()}
    model(**batch).logits.square().mean().backward()
    return [x.grad.full_tensor() for x in model.parameters()]


@pytest.mark.parametrize("units", [("q_proj",), ("forget_gate", "o_norm", "self_attn")], ids="+".join)
def test_fsdp_trains_when_ranks_have_different_numbers_of_documents(on_ranks, units):
    stock = stock_model()
    sum(alone(stock, packed(*x), x).square().mean() / 2 for x in RANKS_LENGTHS).backward()
    for got, want in zip(on_ranks(2, sharded_gradients, units)[0], stock.parameters(), strict=True):
        assert relative_error(got, want.grad.cpu()) <= TOLERANCE
