"""CPUInferKVCache: formats and dense attention."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import reference
from blocks import Blocks, i32
from reference import FORMATS, close, stored
from sparse_kv import CPUInferKVCache


@pytest.mark.parametrize("kv_type", FORMATS)
@pytest.mark.parametrize("head_dim", [32, 72, 80, 96, 256, 512])
def test_formats_keep_what_gguf_and_torch_keep(isa, kv_type, head_dim):
    cache = Blocks(blocks=2, block_len=100, kv_type=kv_type, head_dim=head_dim)
    k = cache.keys(150) * torch.logspace(-7, 3, 150)[:, None, None]
    v = (cache.keys(150) * 4).round() / 4  # many ties, in the rounding and for the largest value
    k[:, 3, :, :32] = 0
    cache.write(k, v)
    got_k, got_v = cache.read([150])
    assert torch.equal(got_k, stored(k, kv_type))
    assert torch.equal(got_v, stored(v, kv_type))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    group=st.sampled_from([1, 2, 3, 4, 7, 8, 16]),
    kv_heads=st.sampled_from([1, 2, 3]),
    head_dim=st.sampled_from([8, 32, 64, 80, 96, 100, 128, 256]),
    block_len=st.sampled_from([1, 16, 100, 256]),
    kv_type=st.sampled_from(FORMATS),
    v_type=st.sampled_from(FORMATS),
    lengths=st.lists(st.integers(1, 1500), min_size=1, max_size=3),
    threads=st.integers(1, 3),
)
def test_dense_attention_equals_float64(isa, group, kv_heads, head_dim, block_len, kv_type, v_type, lengths, threads):
    shape = {"kv_head_num": kv_heads, "q_head_num": group * kv_heads, "head_dim": head_dim, "block_len": block_len}
    cache = Blocks(len(lengths), -(-max(lengths) // block_len), threads, kv_type=kv_type, v_type=v_type, **shape)
    q, k, v = cache.query() * 2, cache.keys(max(lengths)), cache.keys(max(lengths))
    cache.write(k, v)
    out, lse = cache.attend(q, lengths)
    for b, length in enumerate(lengths):
        want, want_lse = reference.attention(q[b], stored(k[b, :length], kv_type), stored(v[b, :length], v_type))
        close(out[b], want, reference.rounding(kv_type, v_type))
        close(lse[b], want_lse, reference.rounding(kv_type, v_type))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3), (torch.float32, 1e-5)])
def test_a_step_stores_its_token_and_adds_one_to_the_length(isa, dtype, tolerance):
    cache = Blocks(batch=2)
    k, v, lengths = cache.keys(40).to(dtype), cache.keys(40).to(dtype), i32(0, 30)
    cache.write(k[:, :30], v[:, :30])
    for step in range(4):
        q = torch.randn(2, 1, 64, 4).to(dtype).transpose(2, 3)  # channels are not adjacent
        new_k, new_v = (torch.stack([x[0, step], x[1, 30 + step]])[:, None] for x in (k, v))
        out, _ = cache.step(q, new_k, new_v, lengths)
        assert lengths.tolist() == [step + 1, step + 31]
        for b, length in enumerate(lengths):
            close(out[b], reference.attention(q[b], k[b, :length], v[b, :length])[0], tolerance)


def test_pasts_of_0_and_100_prefill_together_in_pieces():
    cache = Blocks(batch=2, blocks=8)
    k, v, q = cache.keys(196), cache.keys(196), cache.query()
    cache.write(k[:, :100], v[:, :100])
    for done in range(0, 96, 32):
        past = [done, 100 + done]
        pieces = [torch.stack([x[b, start : start + 32] for b, start in enumerate(past)]) for x in (k, v)]
        span, _ = cache.write(*pieces, past)
        for b, start in enumerate(past):
            assert torch.equal(span[b, : start + 32], k[b, : start + 32])
    out, _ = cache.attend(q, [96, 196])
    for b, length in enumerate([96, 196]):
        close(out[b], reference.attention(q[b], k[b, :length], v[b, :length])[0])


def test_an_empty_sequence_gives_zeros_and_minus_infinity():
    cache = Blocks()
    out, lse = cache.attend(cache.query(), [0], topk=1, local=1)
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.parametrize("kv_type", FORMATS)
def test_scores_of_120_and_groups_of_zeros_stay_finite(isa, kv_type):
    cache = Blocks(kv_type=kv_type)
    k, v, q = cache.keys(300), cache.keys(300), torch.ones(1, 1, 4, 64)
    k[:, 200], k[:, 10], k[:, 50, :, :32], v[:, 200, :, 32:] = 15, -15, 0, 0
    cache.write(k, v)
    out, lse = cache.attend(q, [300])
    want, want_lse = reference.attention(q[0], stored(k[0], kv_type), stored(v[0], kv_type))
    assert want_lse.min() > 119
    close(out[0], want)
    close(lse[0], want_lse)


@pytest.mark.parametrize(
    ("kv_type", "value", "message"),
    [
        ("FP16", 1e5, "65504"),
        ("Q4_0", 1e6, "Q4_0"),
        ("Q8_0", 1e7, "Q8_0"),
        ("FP32", torch.nan, "finite"),
        ("BF16", -torch.inf, "finite"),
    ],
)
def test_values_that_a_format_cannot_hold_are_refused_and_nothing_changes(isa, kv_type, value, message):
    cache = Blocks(batch=2, kv_type=kv_type)
    cache.write(cache.keys(50), cache.keys(50))
    before = cache.read([50, 50])
    bad = cache.keys(50).bfloat16()
    bad[1, 49, 1, 63] = value
    with pytest.raises(ValueError, match=message):
        cache.write(cache.keys(50).bfloat16(), bad)
    lengths = i32(49, 49)
    with pytest.raises(ValueError, match=message):
        cache.step(cache.query(), bad[:, 49:], bad[:, :1], lengths)
    assert lengths.tolist() == [49, 49]
    assert all(map(torch.equal, cache.read([50, 50]), before))


def test_attn_defaults_to_physical_order_and_the_total_length():
    cache = Blocks()
    cache.table = cache.table.flip(1)
    q, k, v = cache.query(), cache.keys(70), cache.keys(70)
    cache.write(k, v)
    out, lse = torch.empty_like(q), torch.empty(1, 1, 4)
    task = cache.cache.attn(q, out, lse, 0, 0)
    cache.cache.update_cache_total_len(65)
    cache.run(task)
    assert cache.cache.get_cache_total_len() == 65
    close(out[0], reference.attention(q[0], k[0, :65], v[0, :65])[0])


def test_clearing_forgets_only_the_named_blocks():
    cache = Blocks()
    k = cache.keys(96)
    for layer in range(2):
        cache.write(k, k, layer=layer)
    cache.run(cache.cache.clear_kvcache_all_layers(cache.table, i32(33)))
    for layer in range(2):
        got, _ = cache.read([96], layer)
        assert not got[:, :64].any()
        assert torch.equal(got[:, 64:], k[:, 64:])


def test_defaults_are_readable_from_config():
    config = CPUInferKVCache().config
    assert (config.layer_num, config.block_len, config.anchor_num, config.max_block_num) == (32, 256, 4, 512)
    assert (config.anchor_type, config.kv_type, config.retrieval_type) == ("FIXED", "Q4_0", "SHARED")


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ({"q_head_num": 30}, ValueError, "q_head_num is 30"),
        ({"head_dim": 513}, ValueError, "head_dim"),
        ({"block_len": 0}, ValueError, "block_len"),
        ({"block_len": 1.5}, TypeError, "block_len"),
        ({"kv_type": "Q5_0"}, ValueError, "kv_type"),
        ({"v_type": 8}, TypeError, "v_type"),
        ({"anchor_type": "MEAN"}, ValueError, "anchor_type"),
        ({"retrieval_type": "EACH"}, ValueError, "retrieval_type"),
        ({"layer_offset": 1}, ValueError, "layer_offset"),
        ({"max_thread_num": 0}, ValueError, "max_thread_num"),
        ({"max_block_num": 2**30}, MemoryError, "max_block_num"),
    ],
)
def test_bad_constructor_arguments_are_named(arguments, error, name):
    with pytest.raises(error, match=name):
        CPUInferKVCache(**arguments)


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"q_in": torch.zeros(1, 1, 4, 32)}, ValueError, "q_in"),
        ({"q_in": torch.zeros(1, 1, 4, 64).double()}, TypeError, "q_in"),
        ({"k_in": None}, TypeError, "k_in"),
        ({"output": torch.zeros(1).expand(1, 1, 4, 64)}, ValueError, "output"),
        ({"attn_lse": torch.zeros(1, 1, 4).half()}, TypeError, "attn_lse"),
        ({"layer_idx": 2}, ValueError, "layer_idx"),
        ({"block_table": torch.zeros(1, 4).long()}, TypeError, "block_table"),
        ({"block_table": i32(0, 64)[None]}, ValueError, "block_table has 64"),
        ({"block_table": i32(-1, 0)[None]}, ValueError, "block_table has -1"),
        ({"block_table": i32(0)[None]}, ValueError, "block_table has 1 blocks"),
        ({"block_table": torch.zeros(5, 4).int()}, ValueError, "max_batch_size"),
        ({"cache_seqlens": i32(-1)}, ValueError, "cache_seqlens"),
        ({"topk": -2}, ValueError, "topk"),
    ],
)
def test_bad_step_arguments_are_named(change, error, name):
    cache = Blocks()
    tensors = {"q_in": cache.query(), "k_in": cache.keys(1), "v_in": cache.keys(1), "output": cache.query()}
    rest = {"attn_lse": torch.zeros(1, 1, 4), "layer_idx": 0, "block_table": cache.table, "cache_seqlens": i32(40)}
    with pytest.raises(error, match=name):
        cache.run(cache.cache.attn_with_kvcache(**tensors | rest | change))
