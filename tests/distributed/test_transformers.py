"""A transformers model on shards equals one process's, or is refused."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import unattn
from tests.distributed.pool import groups

BATCHES = {  # each row's documents, and the tokens that its attention_mask hides
    "whole": ([[12], [12]], None),
    "uneven": ([[13]], None),
    "packed": ([[5, 1, 7], [2, 10, 1]], None),
    "right": ([[13], [13]], [[], [9, 10, 11, 12]]),
    "left": ([[13], [6, 7]], [[0, 1, 2], [12]]),
}


def start(**settings):
    from tests.integrations import language_models  # only the workers that need transformers import it

    cp = unattn.ContextParallel(groups[2], **settings)
    unattn.integrations.transformers.register(context_parallel=cp)
    return cp, language_models


def compare(kind, batch, is_checkpointed=False, is_compiled=False, **settings):
    cp, models = start(**settings)
    rows, hidden = BATCHES[batch]
    alone, sharded = models.tiny(kind, "eager").cpu(), models.tiny(kind, "unattn_cp").cpu()
    if is_checkpointed:
        sharded.gradient_checkpointing_enable()
    if is_compiled:
        sharded.compile(backend="eager")
    positions = models.positions_of(rows).cpu()
    ids, keep = torch.randint(3, models.VOCABULARY, positions.shape), torch.ones_like(positions)
    for row, columns in enumerate(hidden or []):
        keep[row, columns] = 0
    targets = ids.roll(-1, 1).masked_fill(keep == 0, -100)

    expected = []
    for row, lengths in enumerate(rows):
        for part, places, kept in zip(*(x[row].split(lengths) for x in (ids, positions, keep.bool())), strict=True):
            expected.append(alone(part[kept][None], position_ids=places[kept][None]).logits[0])
    loss = F.cross_entropy(torch.cat(expected), targets[keep.bool()])
    loss.backward()

    shard = cp.shard(targets, fill=-100)
    result = sharded(
        cp.shard(ids), position_ids=cp.shard(positions), attention_mask=cp.shard(keep) if hidden else None,
        labels=shard, shift_labels=shard, num_items_in_batch=keep.sum(),
    )  # fmt: skip
    result.loss.backward()
    logits = cp.unshard(result.logits, seqlens=[ids.shape[1]])
    models.assert_close(logits[keep.bool()], torch.cat(expected))
    ours = [result.loss.detach(), *(x.grad for x in sharded.parameters())]
    for share, whole in zip(ours, [loss, *(x.grad for x in alone.parameters())], strict=True):
        dist.all_reduce(share, group=groups[2])
        assert (share - whole).norm() <= 1e-4 * whole.norm()


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_logits_loss_and_gradients_equal_each_document_alone(pool, kind, batch):
    pool.run(2, compare, kind, batch)


@pytest.mark.parametrize("comm", ["p2p", "all_gather", "a2a"])
def test_checkpointing_in_each_mode(pool, comm):
    pool.run(2, compare, "mistral", "packed", is_checkpointed=True, comm=comm)


@pytest.mark.parametrize("batch", ["packed", "right"])
def test_contiguous_order(pool, batch):
    pool.run(2, compare, "gemma2", batch, order="contiguous")


def test_compiled(pool):
    pool.run(2, compare, "llama", "packed", is_compiled=True)


def keep_max_logit():
    cp, models = start()
    positions, found = models.positions_of([[5, 7]]).cpu(), []
    for name, shard in (("unattn", torch.clone), ("unattn_cp", cp.shard)):
        model = models.tiny("llama", name).cpu()
        options = unattn.integrations.configure(model.model.layers[1].self_attn, max_logit=True)
        model(shard(positions + 3), position_ids=shard(positions))
        found.append(options.max_logit)
    assert found[0].min() > 0.1
    models.assert_close(*found)


def test_the_max_logit_covers_all_ranks(pool):
    pool.run(2, keep_max_logit)


def refuse():
    import transformers

    cp, models = start()
    whole = torch.arange(12)[None]
    ids, llama = cp.shard(whole + 3), models.tiny("llama", "unattn_cp").cpu()

    def check(reason, model=llama, error=unattn.UnsupportedError, **inputs):
        with pytest.raises(error, match=reason):
            model.cpu()(**{"input_ids": ids, "position_ids": cp.shard(whole)} | inputs)

    check("needs position_ids", error=ValueError, position_ids=None)
    check("count up by one", error=ValueError, input_ids=whole, position_ids=whole)
    check("padding mask's shard", error=ValueError, attention_mask=torch.ones(1, 12))
    check("shift labels within", labels=ids)
    check("logits_to_keep", logits_to_keep=1)
    check("cu_seq_lens_q has no sharded form", cu_seq_lens_q=torch.tensor([0, 12]))
    check("attention weights", output_attentions=True)
    check("whole row", transformers.LlamaForSequenceClassification(llama.config))
    check("dropout_p", models.tiny("llama", "unattn_cp", attention_dropout=0.1))
    check("balances its experts", models.tiny("gpt_oss", "unattn_cp"), output_router_logits=True)
    rope = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    check("past 8 tokens", models.tiny("llama", "unattn_cp", **rope))
    holes = {"attention_mask": cp.shard(whole != 4), "position_ids": cp.shard((whole != 4).cumsum(1) - 1)}
    check("padding between", models.tiny("mistral", "unattn_cp"), **holes)
    for kind, reason in [
        ("lfm2", "mix tokens"), ("t5", "encoder"), ("modernbert", "head|causal"), ("doge", "computes on its mask"),
        ("llama4_text", "neither causal|mix"),
    ]:  # fmt: skip
        check(reason, models.tiny(kind, "unattn_cp"))
    with pytest.raises(unattn.UnsupportedError, match="AttentionInterface"):
        models.tiny("bloom", "unattn_cp")
    with pytest.raises(unattn.UnsupportedError, match="To generate"):
        llama.generate(ids, max_new_tokens=1)

    class OwnLoss(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids, labels, **unused):
            return super().forward(input_ids, position_ids=position_ids, labels=labels)

    check("ignores shift_labels", OwnLoss(llama.config), labels=ids, shift_labels=ids)
    for name in ("unattn", "sdpa", "my_flash", "a/b"):
        with pytest.raises(ValueError, match="name must"):
            unattn.integrations.transformers.register(context_parallel=cp, name=name)
    with pytest.raises(ValueError, match="without context_parallel"):
        unattn.integrations.transformers.register(name="unattn_cp")
    plain, eager = (models.tiny("llama", name).cpu()(whole).logits for name in ("unattn", "eager"))
    models.assert_close(plain, eager)


def test_what_would_be_wrong_is_refused_and_other_models_are_left_alone(pool):
    pool.run(2, refuse)


def fill():
    cp = unattn.ContextParallel(groups[2])
    x = torch.arange(1.0, 6.0)[:, None].requires_grad_()
    shard = cp.shard(x, 0, [3, 2], fill=-7)
    shard.sum().backward()
    traced = torch.compile(cp.shard, backend="eager", fullgraph=True)(x.long(), 0, [3, 2], fill=-7)
    assert traced.dtype == torch.int64 and torch.equal(traced, shard.long())
    for bad, error in ((0.5, ValueError), (-100, ValueError), ("0", TypeError)):
        with pytest.raises(error, match="fill must be"):
            cp.shard(x.byte(), 0, fill=bad)
    return shard.flatten().tolist(), x.grad.flatten().tolist()


def test_shard_pads_with_fill(pool):
    assert pool.run(2, fill) == [([1, -7, 4, -7], [1, 0, 0, 1, 0]), ([2, 3, 5, -7], [0, 1, 1, 0, 1])]
