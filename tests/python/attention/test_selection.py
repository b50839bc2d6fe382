"""CPUInferKVCache: anchors, selection and its reuse."""

import pytest
import torch

import reference
from blocks import Blocks, i32
from reference import ANCHORS, BLOCK_ANCHORS, FORMATS, close


def plant(k, q, positions, strength=3.0):
    """Makes some keys point along their group's queries."""
    k[0, positions] += strength * q[0, 0].unflatten(0, (k.shape[2], -1)).mean(1)


@pytest.mark.parametrize("mode", ["SHARED", "SEPARATE"])
@pytest.mark.parametrize("kv_type", FORMATS)
@pytest.mark.parametrize("anchor", ANCHORS)
def test_a_planted_block_is_found(isa, anchor, kv_type, mode):
    cache = Blocks(anchor_type=anchor, kv_type=kv_type, retrieval_type=mode)
    q, k, v = cache.query(), cache.keys(2048), cache.keys(2048)
    plant(k, q, slice(23 * 32, 24 * 32))
    cache.write(k, v)
    out, lse = cache.attend(q, [2048], topk=2, local=1)
    for head in cache.selected():
        assert len(head) == 4 * 32
        assert set(head) >= {*range(32), *range(23 * 32, 24 * 32), *range(2016, 2048)}
    held_k, held_v = cache.read([2048])
    want, want_lse = reference.attention(q[0], held_k[0], held_v[0], reference.only(cache.selected(), 2048, 4))
    close(out[0], want, reference.rounding(kv_type))
    close(lse[0], want_lse, reference.rounding(kv_type))


def anchor_scores(anchor, q, k, importance):
    """[q_heads, blocks], as the manual defines them."""
    blocks = k.double().repeat_interleave(2, 1).unflatten(0, (-1, 32))
    products = (blocks * q.double()).sum(-1)
    if anchor == "BLOCK_MEAN":
        return products.mean(1).T
    if anchor == "BLOCK_MAX":
        return (blocks.amax(1) * q).sum(-1).T
    if anchor == "QUEST":
        return torch.maximum(blocks.amax(1) * q, blocks.amin(1) * q).sum(-1).T
    if anchor == "FIXED":
        return products[:, ::16].amax(1).T
    return products.gather(1, importance.unflatten(0, (-1, 32)).topk(2, 1).indices).amax(1).T


@pytest.mark.parametrize("mode", ["SHARED", "SEPARATE"])
@pytest.mark.parametrize("anchor", BLOCK_ANCHORS)
def test_blocks_rank_by_their_anchors(isa, anchor, mode):
    cache = Blocks(blocks=300, anchor_type=anchor, anchor_num=2, retrieval_type=mode)
    q, k, parts = cache.query(), cache.keys(9600), torch.rand(2, 1, 9600, 4)
    cache.write(k, k)
    for part in parts:
        cache.weigh(part)
    cache.run(cache.cache.clear_importance_all_layers(cache.table, i32(9600)))
    cache.run(cache.cache.calc_anchor_all_layers(cache.table, i32(9600)))
    cache.attend(q, [9590], topk=5, local=2, sink=2)
    scores = (anchor_scores(anchor, q[0, 0], k[0], parts.sum(0)[0])[:, 2:297] / 8).log_softmax(-1)
    best = scores.amax(0).expand(2, -1) if mode == "SHARED" else scores.view(2, 2, -1).amax(1)
    assert cache.selected_blocks() == [
        [0, 1, *sorted((row.topk(5).indices + 2).tolist()), 297, 298, 299] for row in best
    ]


@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize(("topk", "local"), [(None, 1), (2, None), (-1, -1), (7, 1), (0, 9), (10**9, 10**9)])
def test_a_selection_that_covers_everything_is_dense(anchor, topk, local):
    cache = Blocks(anchor_type=anchor)
    q, k, v = cache.query(), cache.keys(300), cache.keys(300)
    cache.write(k, v)
    close(cache.attend(q, [300], topk, local)[0][0], reference.attention(q[0], k[0], v[0])[0])


@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize("local", [0, 1])
def test_reused_selections_keep_the_newest_token(anchor, local):
    cache = Blocks(anchor_type=anchor, layer_num=4, token_step=4, layer_step=2)
    k, v = cache.keys(700), cache.keys(700)
    for layer in range(4):
        cache.write(k[:, :630], v[:, :630], layer=layer)
    far = {}
    for step, length in enumerate(range(631, 701)):
        for layer in range(4):
            q, token = cache.query(), slice(length - 1, length)
            out, _ = cache.step(q, k[:, token], v[:, token], i32(length - 1), 3, local, layer, step)
            selected = cache.selected()
            assert all(head[-1] == length - 1 and len(set(head)) == len(head) for head in selected)
            visible = reference.only(selected, length, 4)
            close(out[0], reference.attention(q[0], k[0, :length], v[0, :length], visible)[0])
            far[step, layer] = [position for position in selected[0] if position < 570]
            assert far[step, layer] == far[step // 4 * 4, layer // 2 * 2]
    assert far[0, 0] != far[0, 2]
    assert far[0, 0] != far[4, 0]


def test_layer_offset_names_the_layers_that_select():
    cache = Blocks(layer_num=4, layer_step=2, layer_offset=1)
    k = cache.keys(2048)
    picks = []
    for layer in range(4):
        cache.write(k, k, layer=layer)
    for step, layer in [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0)]:
        cache.attend(cache.query(), [2048], 4, 1, layer, step)
        picks.append(cache.selected_blocks())
    assert picks[0] != picks[1] == picks[2] != picks[3] == picks[4]


@pytest.mark.parametrize("anchor", ANCHORS)
def test_blocks_filled_by_generation_or_rewritten_get_their_anchors(anchor):
    cache = Blocks(anchor_type=anchor)
    q, k, lengths = cache.query(), cache.keys(640), i32(0)
    plant(k, q, slice(7 * 32, 8 * 32))
    for token in k.split(1, 1):
        cache.step(q, token, token, lengths, topk=1, local=1)
    assert cache.selected_blocks() == [[0, 7, 19]] * 2
    k = k.roll(5 * 32, 1)
    cache.write(k, k)
    cache.attend(q, [640], topk=1, local=1)
    assert cache.selected_blocks() == [[0, 12, 19]] * 2


def test_sparsity_is_the_share_of_dense_attention_that_was_kept(isa):
    cache = Blocks(anchor_type="QUEST", retrieval_type="SEPARATE")
    q, k, share = cache.query() * 3, cache.keys(1000), torch.empty(1, 1, 4)
    cache.write(k, k)
    cache.run(cache.cache.get_attn_sparsity(q, share, 0, cache.table, i32(900), cache.table, i32(1000), 0, 3, 1))
    kept = reference.weights(q[0], k[0]).softmax(-1) * reference.only(cache.selected(), 1000, 4)
    close(share[0, 0], kept.sum(-1)[:, 0])
