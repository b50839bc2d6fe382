"""SKETCH and the key transform, on the CPU and on a GPU."""

import pytest
import torch

import reference
from blocks import Blocks
from models import generate, logits, tokens, twins
from operator_rig import feed, operator, qkv, rig, selected
from reference import close, rotary
from sparse_kv import SparseCache
from sparse_kv.core.native import cpu
from sparse_kv.core.store import Layout

SKETCH = {"anchor_type": "SKETCH", "block_size": 128, "local_windows_len": 0, "block_selection_mode": "SEPARATE"}


def sketched(keys):
    """A tile's keys as the sketch estimates them."""
    if keys.shape[-1] > 256:
        return torch.cat([sketched(span) for span in keys.split(256, -1)], -1)
    mean, channels = keys.mean(0), -(-keys.shape[-1] // 32) * 16
    reach = (keys - mean).abs().amax(0) + 1e-9
    levels = (((keys - mean) / (reach / 2)).floor().clamp(-2, 1) + 0.5) * reach / 2
    return mean + levels * (reach >= reach.topk(channels).values[:, -1:])


def step(attention, q, k, v):
    """Stores all but the last token, and generates that with the query `q`."""
    rig(attention).write(0, 0, k[:-1], v[:-1])
    attention._lengths[0] = None
    return attention.apply(0, 1, len(k) - 1, q[None], k[None, -1:], v[None, -1:], "generate")[0, :, 0]


@pytest.mark.parametrize(
    "options", [SKETCH | {"topk": 1}, {"kv_type": "Q4_0"}, SKETCH | {"topk": 1, "kv_type": "Q4_0"}]
)
def test_a_key_is_found_under_biases_that_rotary_embedding_turns(isa, options, device):
    positions = (torch.linspace(0, 300_000, 16).long()[:, None] + torch.arange(128)).flatten()
    k, wanted = torch.randn(2048, 1, 128), torch.randn(1, 1, 128)
    wanted[..., [62, 63, 126, 127]] = 0
    k[..., [62, 63, 126, 127]] += 300
    k = rotary(k, positions)
    k[777] += wanted[0]
    wanted[..., :2] = 0
    v = torch.zeros_like(k)
    v[777] = 1
    attention = operator(device, q_heads=1, kv_heads=1, head_dim=128, **{"block_size": 128} | options)
    assert step(attention, 2 * wanted.to(device), k.to(device), v.to(device)).min() > 0.9


def test_the_transform_cuts_the_error_of_q4_0_on_keys_with_outliers(isa):
    q, k, v = qkv(1001, head_dim=128)
    k[..., [5, 40, 70, 100]] += 40
    errors = []
    for transform in (True, False):
        attention = operator(head_dim=128, block_size=128, kv_type="Q4_0", key_transform=transform)
        step(attention, q[0, -1:], k[0], v[0])
        held = torch.cat(rig(attention).pieces(0, 0, 1001, k), 1)
        errors.append((held[0] - k[0]).norm() / (k[0] - k[0].mean(0)).norm())
        assert torch.equal(held[:, :4], torch.stack([k[0, :4], v[0, :4]]).half().float()) == transform
    assert errors[0] < 0.1 < 0.5 < errors[1]


@pytest.mark.parametrize(("block_size", "head_dim"), [(32, 64), (100, 80), (200, 96), (256, 128)])
def test_transformed_attention_equals_float64_over_what_is_stored(isa, block_size, head_dim):
    attention, tensors = operator(head_dim=head_dim, block_size=block_size, kv_type="Q4_0"), qkv(700, head_dim=head_dim)
    tensors[1] += 3 * torch.randn(head_dim)
    feed(attention, tensors, 0, 300)
    for past in [*range(300, 600), *range(250, 420)]:  # then rewound, far behind the exact rows
        got = feed(attention, tensors, past, past + 1, "generate")[0]
        if past % 23 == 0:
            k, v = torch.cat(rig(attention).pieces(0, 0, past + 1, got), 1)
            close(got, reference.attention(tensors[0][0, past : past + 1], k, v)[0], 1e-4)
            assert (k - tensors[1][0, : past + 1]).square().mean().sqrt() < 0.1


def test_rewinding_leaves_transformed_rows_as_they_were():
    attention, tensors = operator(block_size=128, kv_type="Q4_0"), qkv(900)
    feed(attention, tensors, 0, 900)
    before = rig(attention).pieces(0, 0, 300, tensors[0])[0]
    for _ in range(3):
        feed(attention, qkv(900), 300, 900)
    assert torch.equal(rig(attention).pieces(0, 0, 300, tensors[0])[0], before)


@pytest.mark.parametrize(
    ("group", "head_dim", "block_len"),
    [(1, 32, 128), (3, 64, 100), (4, 128, 128), (7, 80, 256), (16, 256, 200), (2, 300, 128), (8, 512, 128)],
)
@pytest.mark.parametrize("anchor", ["SKETCH", "EXACT"])
def test_tokens_are_chosen_as_the_manual_says(isa, anchor, group, head_dim, block_len):
    shape = {"q_head_num": 2 * group, "head_dim": head_dim, "block_len": block_len}
    cache, length, count = (
        Blocks(anchor_type=anchor, retrieval_type="SEPARATE", **shape),
        30 * block_len + 1,
        2 * block_len,
    )
    q, k = cache.query(), cache.keys(length) * (0.3 + 3 * (torch.rand(head_dim) < 0.3)) + torch.randn(head_dim)
    cache.write(k, k)
    out, _ = cache.attend(q, [length], topk=2, local=0)
    close(out[0], reference.attention(q[0], k[0], k[0], reference.only(cache.selected(), length, 2 * group))[0], 1e-4)

    def heaviest(scores, count):
        weights = scores[:, 0].softmax(-1).view(2, group, -1).sum(1)[:, block_len:-1]
        return (weights.topk(count).indices + block_len).tolist()

    candidates = [range(block_len, length - 1)] * 2
    if anchor == "SKETCH":
        estimated = torch.cat([sketched(tile) for block in k[0].split(block_len) for tile in block.split(128)])
        visible = reference.only([range(block_len, length - 1)], length, 2 * group)
        candidates = heaviest(reference.weights(q[0], estimated, visible), min(4 * count, 2048))
    visible = reference.only([[0, 1, 2, 3, *head, length - 1] for head in candidates], length, 2 * group)
    for got, want in zip(cache.selected(), heaviest(reference.weights(q[0], k[0], visible), count), strict=True):
        assert len(got) == block_len + count + 1
        assert len(set(got) & set(want)) >= (0.95 if anchor == "SKETCH" else 1) * count


@pytest.mark.parametrize("head_dim", [32, 64, 80, 96, 128, 256, 512])
def test_the_sketch_takes_at_most_one_and_a_half_bits_a_channel(head_dim):
    assert cpu.sketch_bytes(Layout(1, 1, 1, head_dim, 128, 0, 0, False)) * 8 / 128 / head_dim <= 1.5


@pytest.mark.parametrize("length", [1, 127, 128, 129, 1000])
def test_a_budget_of_128_is_dense_up_to_128_and_never_exceeded(length, device):
    ours, _ = twins(device=device)
    ids, cache = tokens(length, 1, device), SparseCache(ours.config, 128)
    logits(ours, ids, cache)
    for length in range(ids.shape[1] + 1, ids.shape[1] + 301):
        logits(ours, tokens(1, 1, device), cache)
        assert cache.stats()["tokens_attended"] == min(length, 128)
    assert cache.stats()["max_tokens_attended"] == 128


def test_the_default_budget_follows_its_formula(device):
    lengths = [1024, 1025, 8192, 32768, 49152, 65536, 131072, 1048576]
    assert [cpu.default_budget(1, length) for length in lengths] == [1024, 512, 512, 1024, 1882, 2898, 4096, 11586]
    ours, _ = twins(device=device)
    cache = SparseCache(ours.config)
    generate(ours, tokens(2000, 1, device), cache, 2)
    assert cache.stats()["tokens_attended"] == 512


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
def test_generated_tokens_join_the_sketch_though_their_mean_has_moved(kv_type, device):
    attention, tensors = operator(device, kv_type=kv_type, topk=1, **SKETCH), qkv(2064, device)
    tensors[1][:, 64:] += 5 * torch.randn(64, device=device)
    tensors[0][:, -1] = tensors[0][:, -1, :1]
    tensors[1][:, 1500] += tensors[0][:, -1, :1]
    feed(attention, tensors, 0, 64)
    for past in range(64, 2064):
        feed(attention, tensors, past, past + 1, "generate")
    assert all(1500 in head and len(head) == 128 + 128 + 16 for head in selected(attention))


@pytest.mark.parametrize("advantage", [0.01, 0.0])
def test_ties_keep_the_few_better_keys_and_the_budget_on_every_run(advantage, device):
    attention = operator(device, max_seq_len=32769, topk=14, **SKETCH)
    q, k = torch.ones(1, 4, 64, device=device), torch.randn(64, device=device).half().float().repeat(32769, 2, 1)
    better = (torch.randperm(32000)[:16] + 200).tolist()
    k[better] += advantage
    step(attention, q, k, k)
    first = selected(attention)
    for head in first:
        assert len(head) == len(set(head)) <= 2048
        assert not advantage or set(better) <= set(head)
    for _ in range(100):
        attention.apply(0, 1, 32768, q[None], k[None, -1:], k[None, -1:], "generate")
        assert selected(attention) == first


@pytest.mark.parametrize("phase", range(4))
def test_the_budget_is_filled_where_a_sample_of_the_tiles_misleads(phase):
    """Every fourth tile outweighs the others, and in one phase the CPU samples only those."""
    length, q = 130 * 128, torch.randn(1, 1, 64)
    k = torch.randn(length, 1, 64)
    heavy = torch.arange(length) // 128 % 4 == phase
    k[heavy] += q[0]
    attention = operator(q_heads=1, kv_heads=1, max_seq_len=length, **SKETCH | {"topk": 8})
    step(attention, q, k, k)
    chosen = [position for position in selected(attention)[0] if 128 <= position < length - 128]
    assert len(chosen) == 8 * 128
    assert heavy[chosen].all()
