"""Steps of several tokens of one sequence, against float64 attention and against one token at a time."""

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


def one_by_one(rig, device, q, k, v, **params):
    return torch.cat([step(rig, device, token, k, v, Mode.DECODE, **params) for token in q.split(1)])


@pytest.mark.parametrize("seed", range(24))
def test_a_step_with_room_for_every_row_is_causal_attention(seed, device):
    pick = random.Random(seed).choice
    kv_heads, dim, count = pick([1, 2, 3]), pick([16, 40, 64, 96, 128, 256]), pick([1, 2, 5, 16, 33, 70, 300])
    kv_type, past = pick(["FP32", "FP16", "BF16", "Q8_0", "Q4_0"]), pick([0, 2, 127, 128, 700])
    q, k, v = rows(past, count, kv_heads * pick([1, 3, 4, 7]), kv_heads, dim)
    k, v = (reference.stored(x, kv_type) for x in (k, v))  # so that rows which a GPU holds exactly are the same
    options = {"kv_type": kv_type, "key_transform": False, "block_size": pick([16, 128, 130, 256])}
    rig, cap = filled(device, q, k, v, past, budget=1024, **options), pick([0.0, 3.0])
    close(
        step(rig, device, q, k, v, softcap=cap),
        reference.attention(q, k, v, softcap=cap)[0],
        reference.rounding(kv_type),
    )


@pytest.mark.parametrize("dim", [48, 64, 128, 256, 320, 512])
def test_transformed_rows_are_attended_as_they_read_back(dim, device):
    q, k, v = rows(600, 40, dim=dim)
    k[..., 3] += 20
    rig = filled(device, q, k, v, 600, budget=1024, kv_type="Q8_0", key_transform=True)
    close(step(rig, device, q, k, v), reference.attention(q, k, v)[0], 0.02)


@pytest.mark.parametrize("seed", range(24))
def test_each_token_gets_the_bits_that_it_has_alone(seed, device):
    pick = random.Random(seed).choice
    past, count = pick([1000, 2045, 2047, 2048, 3070]), pick([2, 3, 4, 5, 16, 33, 140])
    q, k, v = rows(past, count + 3, 2 * pick([1, 4, 6]), 2, pick([32, 128, 256]))
    options = {"kv_type": pick(["FP32", "BF16", "Q8_0"]), "block_size": pick([2, 16, 128, 130, 256])}
    options |= {"budget": pick([12, 40, 300]), "block_selection_mode": pick(["SEPARATE", "SHARED"])}
    together, alone = (filled(device, q, k, v, past, **options) for _ in range(2))
    got = [step(together, device, some, k, v, pick([Mode.DECODE, Mode.EXTEND])) for some in q.split(count)]
    assert torch.equal(torch.cat(got), one_by_one(alone, device, q, k, v))


@pytest.mark.gpu
def test_a_row_that_several_tokens_lack_is_fetched_once():
    q, k, v = rows(5000, 4)
    counts = []
    for some in (q[:1], q[:1].expand(4, -1, -1)):
        step(rig := filled("cuda", q, k, v, 5000, budget=300), "cuda", some, k, v)
        (device,) = rig.backend.devices.values()
        counts.append(int(device._decoders[1, len(some)]._bell.view(torch.int32)[3]))
    assert 0 < counts[0] <= counts[1] < 1.1 * counts[0]


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("token", [0, 13, 29])
def test_a_key_that_one_token_alone_wants_is_attended(token, kv_type, device):
    q, k, v = rows(8000, 30, 8, 2, 128)
    q += 2 * torch.randn(1, 8, 128)  # the others agree on what they want
    q[token, 5] = 2 * k[4321, 1]
    v[4321] = 5
    rig = filled(device, q, k, v, 8000, budget=128, kv_type=kv_type)
    assert step(rig, device, q, k, v)[token, 5].min() > 4.5


@pytest.mark.parametrize("sliding", [1, 7, 100, 600, 5000])
def test_each_token_has_its_own_sliding_window(sliding, device):
    q, k, v = rows(900, 21)
    behind = torch.arange(900, 921)[:, None] - torch.arange(921)
    out = step(filled(device, q, k, v, 900, budget=64), device, q, k, v, sliding=sliding)
    close(out, reference.attention(q, k, v, (behind >= 0) & (behind < sliding))[0])


@pytest.mark.parametrize(("block_size", "count"), [(128, 5), (128, 300), (16, 70), (256, 40)])
def test_decodes_after_an_extend_step_equal_those_after_a_prefill(block_size, count, device):
    q, k, v = rows(2040, count + 200)
    outputs = []
    for mode in (Mode.EXTEND, Mode.PREFILL):
        rig = filled(device, q, k, v, 2040, budget=100, block_size=block_size)
        step(rig, device, q[:count], k, v, mode)
        outputs.append(step(rig, device, q[count:], k, v, Mode.DECODE))
    close(*outputs)


@pytest.mark.parametrize("budget", [100, 2000])
def test_a_step_after_a_rewind_finds_the_rows_that_left_the_gpu(budget, device):
    """A GPU ranks a little differently without its window, so under a budget the peer has been rewound too."""
    q, k, v = rows(3000, 12)
    together, alone = (filled(device, q, k, v, 3000, budget=budget) for _ in range(2))
    for rig in (together, alone):
        rig.backend.synchronize()
        rig.sequence.truncate(1500)
    close(got := step(together, device, q, k, v), one_by_one(alone, device, q, k, v))
    if budget > 1512:
        close(got, reference.attention(q, k[:1512], v[:1512])[0])


def test_the_result_does_not_depend_on_hot_rows_or_threads(device):
    q, k, v = rows(5000, 24)
    rig = filled(device, q, k, v, 5000, budget=300)
    first = step(rig, device, q, k, v)
    rig.sequence.truncate(5000)
    assert torch.equal(step(rig, device, q, k, v), first)
    other = filled(device, q, k, v, 5000, threads=1, budget=300)
    close(step(other, device, q, k, v), first)


@pytest.mark.parametrize("budget", [100, 4000])
def test_rows_that_cannot_be_stored_are_refused_with_all_after_them_and_change_nothing(budget, device):
    q, k, v = rows(2044, 10)
    bad, (together, alone) = k.clone(), (filled(device, q, k, v, 2044, budget=budget) for _ in range(2))
    bad[2049, 1, 7] = torch.inf
    for rig in (together, alone):
        with pytest.raises(ValueError, match="must be finite"):
            step(rig, device, q, bad, v)
        assert rig.sequence.stored_length() <= 2049
        rig.sequence.truncate(2044)
    close(got := step(together, device, q, k, v), one_by_one(alone, device, q, k, v))
    if budget > 2054:
        close(got, reference.attention(q, k, v)[0])
