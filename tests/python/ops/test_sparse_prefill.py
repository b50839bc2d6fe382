"""MInference and XAttention: their estimators, and attention under their patterns."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import reference
from models import decode_logits, exact_cache, logits, tokens, twins
from operator_rig import feed, operator, qkv, rig
from reference import close
from sparse_kv import HybridPolicy, MInferencePolicy, QuestConfig, QuestPolicy, XAttentionPolicy
from sparse_kv.attention.batch import Mode
from sparse_kv.gpu.transfer import Transfer
from sparse_kv.ops import antidiagonal, block_sparse, vertical_slash
from sparse_kv.ops.pattern import BLOCK, Pattern, block_span
from sparse_kv.ops.prefill import AttentionParams

SPARSE = {
    "minference": lambda **more: MInferencePolicy(20, 2, None, 4, 1, min_length=0, **more),
    "xattention": lambda **more: XAttentionPolicy(threshold=0.5, min_length=0, **more),
}
# The plain path on each device, and the Triton kernels.
PLACES = [
    ("cpu", torch.float32),
    *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (torch.float32, torch.half)),
]
TOLERANCES = {torch.float32: 2e-5, torch.half: 4e-3, torch.bfloat16: 3e-2}


def visible(pattern):
    """[q_heads, queries, keys], from the pattern's definition."""
    keys = torch.arange(pattern.position + pattern.tokens)
    queries = keys[pattern.position :, None]
    seen = pattern.blocks.cpu()[:, queries // BLOCK - pattern.position // BLOCK, keys // BLOCK]
    for head, columns in enumerate(() if pattern.columns is None else pattern.columns.cpu()):
        seen[head, :, columns] = True
    return (seen | (queries // BLOCK == keys // BLOCK)) & (keys <= queries)


@pytest.fixture
def patterns(monkeypatch):
    """Every pattern that is attended under."""
    found, attend = [], block_sparse.attend
    monkeypatch.setattr(
        block_sparse, "attend", lambda q, pattern, *rest: found.append(pattern) or attend(q, pattern, *rest)
    )
    return found


def planted(length, place, device="cpu", dtype=torch.float32):
    """Every query attends the key at `place` most."""
    q, k, v = qkv(length, device, dtype=dtype)
    q[..., 0], k[..., 0] = 4, 0
    k[:, place, :, 0] = 200
    return q, k, v


def check_kernel(position, count, cuts, columns, softcap, device="cpu", dtype=torch.float32, dim=24):
    torch.manual_seed(position + count)
    end = position + count
    q, k, v = (x[0] for x in qkv(end, device, dtype=dtype, head_dim=dim))
    span = block_span(position, count)
    blocks = (torch.rand(4, len(span), span.stop) < 0.4).tril(span.start - 1).to(device)
    chosen = torch.rand(4, end).argsort()[:, :columns].sort().values.to(device) if columns else None
    pattern, edges = Pattern(position, count, blocks, chosen), sorted({0, end, *(min(end, x * BLOCK) for x in cuts)})
    seen = visible(pattern)
    want = reference.attention(q[position:], k, v, seen, scale=0.3, softcap=softcap)[0]
    unneeded = ~torch.tensor(pattern.needed(1)[:end])
    k[unneeded] = v[unneeded] = torch.nan
    pieces = [(k[a:b], v[a:b]) for a, b in itertools.pairwise(edges)]
    close(
        block_sparse.attend(q[position:], pattern, pieces, AttentionParams(0.3, softcap), True), want, TOLERANCES[dtype]
    )
    assert pattern.left_out() == pytest.approx(count * (position + end + 1) / 2 - seen.sum().item() / 4)


@settings(max_examples=25)
@given(
    st.integers(0, 700), st.integers(1, 300), st.sets(st.integers(1, 7)), st.integers(0, 90), st.sampled_from([0, 2.0])
)
def test_attention_under_a_pattern_equals_masked_attention(position, count, cuts, columns, softcap):
    check_kernel(position, count, cuts, columns, softcap)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("columns", "softcap", "dtype", "dim"),
    [(0, 0, torch.bfloat16, 128), (150, 0, torch.half, 80), (9, 2.0, torch.half, 256), (9, 0, torch.float32, 64)],
)
def test_the_kernel_equals_masked_attention(columns, softcap, dtype, dim):
    for position, count, cuts in [(0, 700, ()), (1000, 300, (1, 2, 8, 9)), (900, 1, (7,)), (1024, 512, (8,))]:
        check_kernel(position, count, cuts, columns, softcap, "cuda", dtype, dim)


def test_what_a_pattern_leaves_out_is_not_multiplied(monkeypatch):
    monkeypatch.setattr("sparse_kv.ops.prefill.NATIVE_QUERIES", 1 << 30)  # so that the counter sees every product
    (q, k, v), flash = (x[0] for x in planted(1024, 5)), torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with FlopCounterMode(display=False, custom_mapping={flash: lambda q, k, *_, **__: q[:3].numel() * k[2]}) as counter:
        SPARSE["xattention"]().sparse_prefill_attention(q, k, v, 0)
    assert counter.get_flop_counts()["Global"][flash] == 4 * (8 + 7) * BLOCK * BLOCK


def test_column_and_diagonal_sums_equal_those_of_the_attention_matrix(device):
    q, k, _ = (x[0] for x in qkv(300, device))
    weights = reference.weights(q[-64:], k, scale=0.2, softcap=3.0).softmax(-1)
    columns, diagonals = vertical_slash.sums(q[-64:], k, 0.2, 3.0)
    close(columns, weights.sum(1))
    close(diagonals[:, :237], torch.stack([weights.diagonal(236 - d, 1, 2).sum(1) for d in range(237)], 1))


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_minference_keeps_each_head_s_column_and_diagonal(device, dtype, patterns):
    q, k, v = (x[0] for x in qkv(1500, device, dtype=dtype))
    q[:, 0, 0], k[:, :, 0], k[333, 0, 0] = 4, 0, 40
    q[700:, 3] = 2 * k[:800, 1]
    out = MInferencePolicy(3, 2, None, 2, 1, min_length=0).sparse_prefill_attention(q, k, v, 0)
    seen = visible(patterns[0])
    assert seen[0, 333:, 333].all() and seen[3].diagonal(-700).all() and seen[:, 2:, :2].all()
    assert seen[3].diagonal(-400).sum() <= 3  # where it crosses the columns
    close(out, reference.attention(q, k, v, seen)[0], TOLERANCES[dtype])
    MInferencePolicy(
        adaptive_budget=0.1, num_sink_tokens=0, num_recent_diags=400, min_length=0
    ).sparse_prefill_attention(q, k, v, 0)
    assert patterns[1].columns.shape == (4, 30) and visible(patterns[1]).diagonal(-399, 1, 2).all()


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize(("stride", "norm", "chunk_size"), [(8, 1, None), (4, 3, 256)])
def test_xattention_takes_the_fewest_blocks_that_reach_the_threshold(stride, norm, chunk_size, device, dtype, patterns):
    q, k, v = (3 * x[0] for x in qkv(768, device, dtype=dtype))
    XAttentionPolicy(stride, 0.7, chunk_size, norm=norm, min_length=0).sparse_prefill_attention(q, k, v, 0)
    scores, cells = reference.weights(q, k, torch.tensor(True)).cpu(), 768 // stride
    sums = scores.view(4, cells, stride, cells, stride).flip(2).diagonal(0, 2, 4).amax(-1) / 2 / norm
    weights = sums.masked_fill(~torch.ones(cells, cells, dtype=torch.bool).tril(), -torch.inf).softmax(-1)
    shares = weights.view(4, 6, -1, 6, cells // 6).sum(4).mean(2)
    for head, block in itertools.product(range(4), range(6)):
        held, wanted = shares[head, block, block].item(), []
        for other in shares[head, block, :block].argsort(descending=True).tolist():
            wanted += [other] if held < 0.7 else []
            held += shares[head, block, other].item()
        assert patterns[0].blocks[head, block].nonzero()[:, 0].tolist() == sorted(wanted)


def test_xattention_keeps_the_sink_and_the_latest_block_when_told():
    shares = torch.tensor([[[0, 0, 1.0, 0, 0]]])
    kept = [antidiagonal.fewest(shares, 4, 0.9, *flags)[0, 0].tolist() for flags in [(0, 0), (1, 0), (0, 1)]]
    assert kept == [[0, 0, 1, 0, 0], [1, 0, 1, 0, 0], [0, 0, 1, 1, 0]]


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("chunk", [512, 2051])
def test_a_strong_key_is_kept_by_every_later_block_and_the_future_changes_nothing(chunk, device, dtype, patterns):
    tensors = planted(2051, 700, device, dtype)

    def run(**options):
        attention = operator(device, policy=XAttentionPolicy(min_length=0, **options))
        return torch.cat([feed(attention, tensors, i, i + chunk) for i in range(0, 2051, chunk)], 1)[0]

    outs = [run(), run(use_triton=False, use_bsa=False)]
    assert len(patterns) == (8 if chunk == 512 else 2)
    for pattern in patterns:
        later = pattern.blocks[:, max(0, 6 - pattern.span.start) :].cpu()
        assert (later == (torch.arange(later.shape[2]) == 5)).all()
    close(outs[0][700:], reference.attention(tensors[0][0, 700:], tensors[1][0], tensors[2][0])[0], TOLERANCES[dtype])
    close(outs[1][700:], outs[0][700:], TOLERANCES[dtype])
    for x in tensors:
        x[:, 2000] = 30 * torch.randn_like(x[:, 2000])
    assert torch.equal(run()[:1920], outs[0][:1920])


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize(("kv_type", "block_size"), [("FP32", 100), ("Q8_0", 32), ("Q4_0", 256)])
def test_ragged_chunks_over_the_store_equal_masked_attention(name, kv_type, block_size, device, dtype, patterns):
    tensors = qkv(1300, device, dtype=dtype)
    attention = operator(device, policy=SPARSE[name](), kv_type=kv_type, block_size=block_size, prefill_chunk_size=300)
    feed(attention, tensors, 0, 811)
    out, (q, k, v) = feed(attention, tensors, 811, 1300)[0], (x[0].clone() for x in tensors)
    k[:811], v[:811] = torch.cat(rig(attention).pieces(0, 0, 811, q), 1)
    for pattern in patterns[-2:]:
        begin, end = pattern.position, pattern.position + pattern.tokens
        want = reference.attention(q[begin:end], k[:end], v[:end], visible(pattern))[0]
        close(out[begin - 811 : end - 811], want, TOLERANCES[dtype])
        assert pattern.left_out() > 0
    SPARSE[name]().sparse_prefill_attention(q[1111:], k, v, 0)
    assert torch.equal(visible(patterns[-1]), visible(patterns[-2]))


@pytest.mark.gpu
def test_only_needed_values_cross_the_bus(monkeypatch):
    tensors, sent, copy = planted(4096, 700, "cuda", torch.half), [], Transfer._copy
    attention = operator("cuda", policy=SPARSE["xattention"](), kv_type="FP16")
    feed(attention, tensors, 0, 3072)

    def counted(self, stream, runs, image, to_device):
        sent.extend(size for _, size in runs if to_device)
        copy(self, stream, runs, image, to_device)

    monkeypatch.setattr(Transfer, "_copy", counted)
    out = feed(attention, tensors, 3072, 4096)[0]
    assert sum(sent) == BLOCK * 2 * 2 * 64 * 2
    close(out, reference.attention(tensors[0][0, 3072:], tensors[1][0], tensors[2][0])[0], 4e-3)


@pytest.mark.parametrize(
    ("policy", "length"),
    [
        (XAttentionPolicy(threshold=1, min_length=0), 600),
        (MInferencePolicy(adaptive_budget=1, min_length=0), 600),
        (XAttentionPolicy(threshold=0.1, min_length=601), 600),
        (MInferencePolicy(adaptive_budget=0.01), 600),
        *((make(), length) for make in SPARSE.values() for length in (1, 63, 65)),
    ],
)
def test_full_settings_and_short_prompts_are_dense(policy, length, device):
    q, k, v = (x[0] for x in qkv(length, device))
    close(policy.sparse_prefill_attention(q, k, v, 0), reference.attention(q, k, v)[0])


@pytest.mark.parametrize("name", SPARSE)
def test_rows_of_different_lengths_equal_their_runs_alone(name, device):
    tensors, attention = (
        [planted(700, 200, device), planted(1100, 450, device)],
        operator(device, policy=SPARSE[name]()),
    )
    attention._use_rows("bsz", 2)
    outs = [[], []]
    for begin, (b, row) in itertools.product((0, 400), enumerate(tensors)):
        chunk = (x[0, begin : 400 if not begin else None] for x in row)
        outs[b].append(rig(attention, b).attend(Mode.PREFILL, begin, *chunk))
    for row, got in zip(tensors, outs, strict=True):
        alone = operator(device, policy=SPARSE[name]())
        close(torch.cat(got), torch.cat([feed(alone, row, 0, 400)[0], feed(alone, row, 400, 1100)[0]]))


@pytest.mark.parametrize("name", SPARSE)
def test_a_model_prefills_sparsely_and_then_decodes_as_told(name, device):
    ours, _ = twins("gemma2", device)
    ids, policy = tokens(702, 1, device), SPARSE[name]()
    quest = HybridPolicy(policy, QuestPolicy(QuestConfig(2)))
    for options, attended in [
        ({"policy": policy}, 702),
        ({"policy": policy, "budget": 99}, 99),
        ({"policy": quest}, 94),
    ]:
        cache = exact_cache(ours, **options)
        got = decode_logits(ours, ids, cache, 700)
        assert cache.stats()["tokens_attended"] == attended
        assert 0.2 < cache.stats()["prefill_density"] < 0.9
    assert not torch.allclose(got, logits(ours, ids)[:, 700:], atol=1e-3)


@pytest.mark.parametrize(
    ("make", "error", "name"),
    [
        (lambda: XAttentionPolicy(stride=12), ValueError, "stride"),
        (lambda: XAttentionPolicy(threshold=float("nan")), ValueError, "threshold"),
        (lambda: XAttentionPolicy(chunk_size=5), ValueError, "chunk_size"),
        (lambda: XAttentionPolicy(norm="1"), TypeError, "norm"),
        (lambda: MInferencePolicy(adaptive_budget=30), ValueError, "adaptive_budget"),
        (lambda: MInferencePolicy(slash_size=-1), ValueError, "slash_size"),
        (lambda: XAttentionPolicy().sparse_prefill_attention(*qkv(9), 0), ValueError, "q has shape"),
        (
            lambda: XAttentionPolicy().sparse_prefill_attention(*(x[0] for x in qkv(9, q_heads=3)), 0),
            ValueError,
            "heads",
        ),
    ],
)
def test_bad_arguments_are_named(make, error, name):
    with pytest.raises(error, match=name):
        make()
