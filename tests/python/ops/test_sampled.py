"""SKETCH_PREFILL: its estimate, attention over its samples, and what it keeps."""

import importlib
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from models import logits, tokens, twins
from operator_rig import feed, operator, qkv, rig
from reference import close
from sparse_kv import SparseCache, create_sparse_policy, prepare
from sparse_kv.core.native import cpu
from sparse_kv.models import forward
from sparse_kv.ops import prefill, sampled
from sparse_kv.ops.prefill import AttentionParams
from sparse_kv.ops.sampled import TILE
from sparse_kv.policies import sketch_prefill

PLACES = [("cpu", torch.float32), pytest.param("cuda", torch.half, marks=pytest.mark.gpu)]
TOLERANCES = {torch.float32: 2e-5, torch.half: 5e-3, torch.bfloat16: 3e-2}
SHAPES = [(torch.bfloat16, 128, 0), (torch.half, 80, 0), (torch.half, 256, 2.0)]


def policy(samples):
    return create_sparse_policy("SKETCH_PREFILL", samples=samples, min_length=0)


def attend(q, k, v, edges, params, samples):
    """Attends the tokens from the last edge on, over the earlier pieces. Also returns the pairs left out."""
    at = edges[-1]
    running = sampled.SampledAttention(q[at:], (k[at:], v[at:]), at, params, samples, 0)
    for begin, end in itertools.pairwise(edges):
        running.add(k[begin:end], v[begin:end], begin)
    return running.finish(), running.left_out


def steps(device):
    """The device's estimate, and its attention over a sample."""
    if device == "cpu":
        return sampled._estimate, sampled._add_sample
    module = importlib.import_module("sparse_kv.ops.triton_sampled")
    return module.estimate, module.add_sample


def sampled_attention(q, k, v, position, chances, **params):
    """Float64 attention over the chunk's own keys, and the weighted sample that the chances define."""
    sums = chances.long().cumsum(2) + cpu.CERTAIN // 2
    drawn = sums // cpu.CERTAIN > (sums - chances) // cpu.CERTAIN
    bias = torch.where(drawn, (cpu.CERTAIN / chances.double()).log(), -torch.inf)
    scores = reference.weights(q, k, **params)
    scores[:, :, :position] += bias.repeat_interleave(TILE, 1)[:, : len(q)]
    values = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), drawn.sum(2)


def check_steps(position, count, softcap, device="cpu", dtype=torch.float32, dim=24):
    torch.manual_seed(position + count)
    q, k, v = (x[0] for x in qkv(position + count, device, dtype=dtype, head_dim=dim))
    q, params, tiles = q[position:], AttentionParams(0.2, softcap), -(-count // TILE)
    estimate, add_sample = steps(device)
    queries, offsets = 0.2 * torch.randn(8, 4, tiles, dim).to(q), 2 + torch.randn(8, 4, tiles, device=device)
    offsets[:, 1] -= 30
    chances, misses = estimate(queries, offsets, k[:position], 1e5)
    scores = torch.einsum("rhtd,khd->rhtk", queries.double(), k[:position].double().repeat_interleave(2, 1))
    terms = (scores + offsets[..., None]).exp()
    assert (chances - terms.norm(dim=0).clamp(max=cpu.CERTAIN)).abs().max() < 1.1 and not chances[1].any()
    want = terms[4:].square().sum(0).clamp(max=1e5) * (1 - terms[:4].norm(dim=0) / cpu.CERTAIN).clamp(min=0)
    torch.testing.assert_close(misses.double(), want.sum(2), rtol=2e-3, atol=1e-3)
    gains = torch.tensor([1, 7, 2.5, 90], device=device)
    out, lse = prefill.attend(q, k[position:], v[position:], 0, params)
    total = out.float().contiguous(), lse.contiguous()
    (got, _), counts = add_sample(total, q, k[:position], v[:position], chances, gains, params)
    chances = (chances * gains[:, None, None]).clamp(max=cpu.CERTAIN).short()
    want, drawn = sampled_attention(q, k, v, position, chances, scale=0.2, softcap=softcap)
    assert counts.tolist() == drawn.tolist()
    close(got, want, TOLERANCES[dtype])


@settings(max_examples=25)
@given(st.integers(1, 700), st.integers(1, 300), st.sampled_from([0, 2.0]))
def test_both_steps_equal_their_definitions(position, count, softcap):
    check_steps(position, count, softcap)


def test_every_instruction_set_attends_a_sample_alike(isa):
    check_steps(900, 200, 0, dim=64)


@pytest.mark.parametrize("value", [1e30, torch.inf, torch.nan])
def test_a_key_whose_estimate_overflows_is_certain(value, isa):
    k = torch.zeros(70, 1, 8)
    k[33] = value
    chances, misses = sampled._estimate(torch.ones(16, 1, 1, 8), torch.full((16, 1, 1), 0.1), k, 1e5)
    assert chances.flatten().tolist() == [4] * 33 + [cpu.CERTAIN] + [4] * 36 and misses.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dim", "softcap"), SHAPES)
def test_the_kernels_equal_their_definitions(dtype, dim, softcap):
    for position, count in [(3, 130), (1500, 300), (4096, 512)]:
        check_steps(position, count, softcap, "cuda", dtype, dim)


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_with_samples_for_all_it_is_dense_over_any_pieces_and_with_learned_sinks(device, dtype, monkeypatch):
    monkeypatch.setattr(sampled, "MAX_KEYS", 300)
    (q, k, v), sinks = (x[0] for x in qkv(1200, device, dtype=dtype)), torch.tensor([1.0, 5, 7, 9], device=device)
    got, left_out = attend(q, k, v, [0, 1, 70, 890, 900], AttentionParams(0.1, sinks=sinks), 10**9)
    want, lse = reference.attention(q[900:], k, v, scale=0.1)
    close(got, want * torch.sigmoid(lse - sinks)[..., None], TOLERANCES[dtype])
    assert left_out == 0


def attend_last(q, k, v, samples, count=512):
    """The attention of the last queries, dense attention's, and the share of the earlier keys that they attended."""
    at, params = len(k) - count, AttentionParams(q.shape[2] ** -0.5)
    got, left_out = attend(q, k, v, [0, at], params, samples)
    return got, reference.attention(q[at:], k, v)[0], 1 - left_out / (at * count)


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_a_needle_that_one_query_wants_survives(device, dtype):
    q, k, v = (x[0] for x in qkv(4096, device, dtype=dtype))
    q *= 0.3
    wanting = list(zip(range(3590, 4096, 37), itertools.cycle(range(4)), range(100, 3400, 211), strict=False))
    for query, head, key in wanting:
        q[query, head] = 2 * k[key, head // 2]
    got, want, density = attend_last(q, k, v, 8)
    assert density < 0.2
    for query, head, _ in wanting:
        close(got[query - 3584, head], want[query - 3584, head], 0.05)


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_a_head_that_copies_becomes_dense_and_the_others_stay_sparse(device, dtype):
    q, k, v = (x[0] for x in qkv(4096, device, dtype=dtype))
    q *= 0.3
    q[3584:, 2] = 4 * k[1000:1512, 1]
    got, want, density = attend_last(q, k, v, 8)
    close(got[:, 2], want[:, 2], TOLERANCES[dtype])
    assert 0.25 < density < 0.4


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_a_head_whose_outliers_find_keys_of_their_own_keeps_those_of_the_other_queries(device, dtype):
    q, k, v = (x[0] for x in qkv(16384, device, dtype=dtype, head_dim=128))
    q *= 0.3
    k[0, :, 0], q[:, :, 0] = 40, 3  # a sink, which leaves the other keys small chances
    q[-256::8, 2, 1:] += 1.1 * k[1000:1032, 1, 1:]  # too few to spread their pools
    got, want, density = attend_last(q, k, v, 2000, 256)
    close(got[:, 2], want[:, 2], 0.05)
    assert density < 0.35


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_the_sample_stands_for_the_keys_that_are_left_out(device, dtype):
    q, k, v = (x[0] for x in qkv(4096, device, dtype=dtype))
    q *= 0.1
    v[:3400] += 3  # which the sink and the latest keys know next to nothing of
    got, want, density = attend_last(q, k, v, 10)
    assert density < 0.2 and (got - want).norm() / want.norm() < 0.06


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("kv_type", ["FP32", "Q8_0"])
def test_chunks_over_the_store_equal_the_same_rows_given_at_once(kv_type, device, dtype, monkeypatch):
    monkeypatch.setitem(sketch_prefill.SPANS, device, 400)
    tensors, attention = qkv(1300, device, dtype=dtype), operator(device, policy=policy(20), kv_type=kv_type)
    feed(attention, tensors, 0, 900)
    got, (q, k, v) = feed(attention, tensors, 900, 1300)[0], (x[0].clone() for x in tensors)
    k[:900], v[:900] = torch.cat(rig(attention).pieces(0, 0, 900, q), 1)
    close(got, policy(20).sparse_prefill_attention(q[900:], k, v, 0), TOLERANCES[dtype])
    dense = reference.attention(q[900:], k, v)[0]
    close(got[-128:], dense[-128:], TOLERANCES[dtype])
    assert (got[:256] - dense[:256]).abs().max() > 0.1


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_a_prepared_model_reads_sparsely_and_only_the_prompt_s_end_is_exact(family, monkeypatch):
    monkeypatch.setitem(forward.CHUNKS, "cpu", 256)
    (ours, stock), ids, exact, make = twins(family), tokens(1024, 1), set(), sampled.SampledAttention
    monkeypatch.setattr(sketch_prefill, "SampledAttention", lambda *args: exact.add((args[2], args[5])) or make(*args))
    prepare(ours)
    for samples in (2, 10**9):
        cache = SparseCache(ours.config, kv_type="FP32", policy=policy(samples))
        got = forward.last_logits(ours, cache, ids)
        assert (cache.stats()["prefill_density"] < 0.9) == (samples == 2)
    close(got, logits(stock, ids)[:, -1], 1e-4)
    assert exact == {(256, 0), (512, 0), (768, 128)}


@pytest.mark.parametrize(("samples", "error"), [(0, ValueError), ("many", TypeError), (0.5, TypeError)])
def test_a_bad_number_of_samples_is_named(samples, error):
    with pytest.raises(error, match="samples"):
        policy(samples)
