"""The extend step against float64 attention, on the CPU and on a GPU."""

import random

import pytest
import torch

import reference
from operator_rig import Rig
from reference import close
from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core.options import CacheOptions, Shape
from sparse_kv.core.pool import new_pool
from sparse_kv.core.store import BlockStore
from sparse_kv.ops.prefill import AttentionParams

TF32 = 4e-3  # a GPU's products have ten bits


def filled(device, q, k, v, past, threads=2, **options):
    """A sequence of one layer that holds the first `past` rows."""
    options = {"block_size": 128, "kv_type": "FP32", "block_selection_mode": "SEPARATE"} | options
    store = BlockStore(Shape(1, k.shape[1], *q.shape[1:]), CacheOptions(anchor_type="SKETCH", **options))
    rig = Rig(AttentionBackend(KVCache(store, new_pool("threads", threads))), Sequence(store))
    if past:
        rig.write(0, 0, k[:past].to(device), v[:past].to(device))
        rig.sequence.advance(past, {})
    return rig


def step(rig, device, q, k, v, mode=Mode.EXTEND, **params):
    """Runs the queries as the next tokens, whose rows lie at their positions."""
    past, end = rig.sequence.length, rig.sequence.length + len(q)
    batch = ForwardBatch((BatchEntry(rig.sequence, past, len(q), mode),))
    tensors = (x.to(device) for x in (q, k[past:end], v[past:end]))
    out = rig.backend.forward(0, *tensors, AttentionParams(q.shape[2] ** -0.5, **params), batch)
    rig.backend.synchronize()
    rig.sequence.advance(len(q), {})
    return out.cpu()


def rows(length, count, q_heads=4, kv_heads=2, dim=64):
    return torch.randn(count, q_heads, dim), *torch.randn(2, length + count, kv_heads, dim)


def chosen(rig, count):
    devices = rig.backend.devices.values()
    return next((x.extended(count) for x in devices), None) or rig.backend.cache.store.native.selected()


def visible(heads, past, count, q_heads):
    own = torch.ones(count, past + count, dtype=torch.bool).tril(past) & (torch.arange(past + count) >= past)
    return reference.only(heads, past + count, q_heads) | own


def tolerance(device, kv_type="FP32"):
    return TF32 if device.type == "cuda" else reference.rounding(kv_type)


@pytest.mark.parametrize("seed", range(24))
def test_a_step_with_room_for_every_row_is_causal_attention(seed, device):
    pick = random.Random(seed).choice
    kv_heads, dim, count = pick([1, 2, 3]), pick([16, 40, 64, 96, 128, 256]), pick([1, 2, 5, 16, 33, 70, 300])
    kv_type, past = pick(["FP32", "FP16", "BF16", "Q8_0", "Q4_0"]), pick([0, 2, 127, 128, 700])
    q, k, v = rows(past, count, kv_heads * pick([1, 3, 4, 7]), kv_heads, dim)
    k, v = (reference.stored(x, kv_type) for x in (k, v))  # so that rows which a GPU holds exactly are the same
    options = {"kv_type": kv_type, "key_transform": False, "block_size": pick([16, 128, 130, 256])}
    rig, cap = filled(device, q, k, v, past, budget=450, **options), pick([0.0, 3.0])
    close(
        step(rig, device, q, k, v, softcap=cap),
        reference.attention(q, k, v, softcap=cap)[0],
        tolerance(device, kv_type),
    )


@pytest.mark.parametrize("dim", [48, 64, 128, 256, 320, 512])
def test_transformed_rows_are_attended_as_they_read_back(dim, device):
    q, k, v = rows(600, 40, dim=dim)
    k[..., 3] += 20
    rig = filled(device, q, k, v, 600, budget=450, kv_type="Q8_0", key_transform=True)
    close(step(rig, device, q, k, v), reference.attention(q, k, v)[0], 0.02)


@pytest.mark.parametrize("mode", ["SEPARATE", "SHARED"])
@pytest.mark.parametrize(("past", "count"), [(1000, 3), (2047, 9), (1500, 20)])
def test_all_tokens_attend_all_the_chosen_rows_and_their_own_past(isa, past, count, mode, device):
    q, k, v = rows(past, count)
    rig = filled(device, q, k, v, past, budget=40, block_selection_mode=mode)
    out, heads = step(rig, device, q, k, v), chosen(rig, count)
    reach = rig.backend.options.extend_range(past, count)
    unsketched = max(0, reach.window_begin - past // 128 * 128)
    assert {len(set(head)) for head in heads} == {4 + reach.tokens + unsketched + past + 1 - reach.window_begin}
    assert (heads[0] == heads[1]) == (mode == "SHARED")
    close(out, reference.attention(q, k, v, visible(heads, past, count, 4))[0], tolerance(device))


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("token", [0, 13, 29])
def test_a_key_that_one_token_alone_wants_is_attended(token, kv_type, device):
    q, k, v = rows(8000, 30, 8, 2, 128)
    q += 2 * torch.randn(1, 8, 128)  # the others agree on what they want
    q[token, 5] = 2 * k[4321, 1]
    v[4321] = 5
    rig = filled(device, q, k, v, 8000, budget=128, kv_type=kv_type)
    assert step(rig, device, q, k, v)[token, 5].min() > 4.5
    assert len(chosen(rig, 30)[1]) < 800


def test_the_chosen_rows_hold_nearly_the_most_that_any_could(device):
    q, k, v = rows(6000, 32, dim=128)
    k[..., :32] *= 3
    rig = filled(device, q, k, v, 6000, budget=200)
    step(rig, device, q, k, v)
    weights = reference.weights(q, k).softmax(-1).unflatten(0, (2, 2)).sum((1, 2))[:, :6000]
    for own, head in zip(weights, chosen(rig, 32), strict=True):
        assert own[head[:-1]].sum() > 0.7 * own.topk(len(head)).values.sum()


def test_the_sample_stands_in_for_rows_that_are_left_out(device):
    q, k, v = rows(9000, 8)
    q, v[4:8900] = q / 20, v[4:8900] + 3  # wide attention, and a window unlike the rest
    rig = filled(device, q, k, v, 9000, budget=200)
    out, want = step(rig, device, q, k, v), reference.attention(q, k, v)[0]
    unweighted = reference.attention(q, k, v, visible(chosen(rig, 8), 9000, 8, 4))[0]
    assert (out - want).mean().abs() < 0.3 * (unweighted - want).mean().abs()


@pytest.mark.parametrize("sliding", [1, 7, 100, 600, 5000])
def test_each_token_has_its_own_sliding_window(sliding, device):
    q, k, v = rows(900, 21)
    behind = torch.arange(900, 921)[:, None] - torch.arange(921)
    out = step(filled(device, q, k, v, 900, budget=64), device, q, k, v, sliding=sliding)
    close(out, reference.attention(q, k, v, (behind >= 0) & (behind < sliding))[0], tolerance(device))


@pytest.mark.parametrize(("block_size", "count"), [(128, 5), (128, 300), (16, 70), (256, 40)])
def test_decodes_after_an_extend_step_equal_those_after_a_prefill(block_size, count, device):
    q, k, v = rows(2040, count + 200)
    outputs = []
    for mode in (Mode.EXTEND, Mode.PREFILL):
        rig = filled(device, q, k, v, 2040, budget=100, block_size=block_size)
        step(rig, device, q[:count], k, v, mode)
        outputs.append(step(rig, device, q[count:], k, v, Mode.DECODE))
    close(*outputs)


def test_a_step_after_a_rewind_finds_the_rows_that_left_the_gpu(device):
    q, k, v = rows(3000, 12)
    outputs = []
    for written in (1500, 3000):
        rig = filled(device, q, k, v, written, budget=100)
        rig.backend.synchronize()
        rig.sequence.truncate(1500)
        outputs.append(step(rig, device, q, k, v))
    close(*outputs, tolerance(device))


def test_the_result_does_not_depend_on_hot_rows_or_threads(device):
    q, k, v = rows(5000, 24)
    rig = filled(device, q, k, v, 5000, budget=300)
    first, heads = step(rig, device, q, k, v), chosen(rig, 24)
    rig.sequence.truncate(5000)
    assert torch.equal(step(rig, device, q, k, v), first)
    other = filled(device, q, k, v, 5000, threads=1, budget=300)
    close(step(other, device, q, k, v), first)
    assert chosen(other, 24) == heads


def test_rows_that_cannot_be_stored_are_refused_and_change_nothing(device):
    q, k, v = rows(2000, 10)
    rig, bad = filled(device, q, k, v, 2000, budget=100), k.clone()
    bad[2005, 1, 7] = torch.inf
    with pytest.raises(ValueError, match="must be finite"):
        step(rig, device, q, bad, v)
    rig.sequence.truncate(2000)
    assert torch.equal(step(rig, device, q, k, v), step(filled(device, q, k, v, 2000, budget=100), device, q, k, v))
