"""Policies, alone and through the public classes."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from models import decode_logits, exact_cache, generate, logits, tokens, twins
from operator_rig import feed, operator, qkv, selected
from reference import close
from sparse_kv import (
    BlockMetadataManager,
    FullAttentionPolicy,
    HybridPolicy,
    PolicyContext,
    QuestConfig,
    QuestPolicy,
    SparseCache,
    SparsePolicy,
    SparsePolicyType,
    StreamingLLMConfig,
    StreamingLLMPolicy,
    VerticalSlashConfig,
    VerticalSlashPolicy,
    create_sparse_policy,
)
from sparse_kv.policies import runner


def context(query=None, is_prefill=False):
    return PolicyContext(0, 1, 0, query, is_prefill)


def in_python(policy):
    """The same policy as a user's subclass, which is asked at every step."""

    class Asked(type(policy)):
        def select_blocks(self, available_blocks, ctx):
            return super().select_blocks(available_blocks, ctx)

    return Asked(policy.config)


class EveryOther(SparsePolicy):
    def __init__(self):
        self.contexts, self.keys, self.calls = [], {}, []

    def initialize(self, *sizes):
        self.keys, self.room = {}, sizes[3]
        self.calls.append(("initialize", *sizes))

    def on_block_offloaded(self, cpu_block_id, layer_id, k_cache, num_valid_tokens):
        assert 0 <= cpu_block_id < self.room and num_valid_tokens == len(k_cache)
        self.keys[layer_id, cpu_block_id] = k_cache

    def on_decode_offload(self, *block):
        self.calls.append(("decoded", *block[:2]))
        super().on_decode_offload(*block)

    def reset(self):
        self.calls.append(("reset",))

    def select_blocks(self, available_blocks, ctx):
        self.contexts.append(ctx)
        self.seen = torch.cat([self.keys[ctx.layer_id, block] for block in available_blocks])
        return available_blocks[1::2]


@pytest.mark.parametrize(
    ("policy", "count", "kept"),
    [
        (FullAttentionPolicy(), 5, [0, 1, 2, 3, 4]),
        (VerticalSlashPolicy(), 4, [0, 1, 2, 3]),
        (VerticalSlashPolicy(), 5, [0, 3, 4]),
        (VerticalSlashPolicy(VerticalSlashConfig(0, 0, 0)), 3, []),
        (StreamingLLMPolicy(), 6, [0, 3, 4, 5]),
        (StreamingLLMPolicy(StreamingLLMConfig(2, 2)), 3, [0, 1, 2]),
        (QuestPolicy(QuestConfig(2)), 6, [0, 1, 2, 3, 4, 5]),  # with no query
        (HybridPolicy(FullAttentionPolicy(), StreamingLLMPolicy(StreamingLLMConfig(1, 1))), 4, [0, 3]),
    ],
)
def test_built_in_policies_keep_these_blocks_in_the_given_order(policy, count, kept):
    blocks = [7, 3, 9, 1, 8, 2][:count]
    assert policy.select_blocks(blocks, context()) == [blocks[i] for i in kept]


def test_quest_ranks_by_the_bound_of_valid_tokens():
    manager, keys, q = (
        BlockMetadataManager(12, 1, 1, 16, torch.float32),
        torch.randn(12, 8, 1, 16),
        torch.randn(1, 1, 16),
    )
    keys[:, 5:] *= 100
    policy = QuestPolicy(QuestConfig(5, 4, 1, 1), manager)
    for block in range(12):
        policy.on_prefill_offload(block, 0, keys[block], 5)
    lowest, highest = manager.get_block_metadata([3, 1], 0)
    assert torch.equal(lowest, keys[[3, 1], :5].amin(1)) and torch.equal(highest, keys[[3, 1], :5].amax(1))
    best = (keys[1:11, :5] * q).amax(1).sum((1, 2)).topk(3).indices + 1
    assert policy.select_blocks(list(range(12)), context(q)) == [0, *sorted(best.tolist()), 11]
    assert policy.select_blocks([4, 2, 6, 1], context(q)) == [4, 2, 6, 1]
    policy.reset()
    assert not any(x.any() for x in manager.get_block_metadata(range(12), 0))


def check_native_against_python(policy, prompt, device="cpu"):
    tensors, outs = qkv(prompt + 12, device, 2), []
    for each in (policy, in_python(policy)):
        attention = operator(device, block_size=8, policy=each)
        assert attention._backend.capturable == (each is policy)
        feed(attention, tensors, 0, prompt)
        outs.append(
            [(feed(attention, tensors, i, i + 1, "generate"), selected(attention)) for i in range(prompt, prompt + 12)]
        )
    for (native, native_tokens), (asked, asked_tokens) in zip(*outs, strict=True):
        assert [sorted(head) for head in native_tokens] == [sorted(head) for head in asked_tokens]
        close(native, asked)
    q, k, v = (x[-1] for x in tensors)
    close(native[-1], reference.attention(q[-1:], k, v, reference.only(native_tokens, len(k), 4))[0])


@settings(max_examples=25)
@given(st.integers(0, 2), st.lists(st.integers(0, 3), min_size=3, max_size=3), st.integers(0, 7), st.integers(1, 70))
def test_native_selection_equals_select_blocks(kind, counts, threshold, prompt):
    torch.manual_seed(prompt)
    policies = [
        VerticalSlashPolicy(VerticalSlashConfig(*counts[:2], threshold)),
        StreamingLLMPolicy(StreamingLLMConfig(*counts[:2])),
        QuestPolicy(QuestConfig(2 * counts[2], threshold, *counts[:2])),
    ]
    check_native_against_python(policies[kind], prompt)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "policy", [VerticalSlashPolicy(VerticalSlashConfig(0, 1, 6)), QuestPolicy(QuestConfig(3, 6, 1))]
)
def test_built_in_policies_are_captured_and_cross_their_threshold_in_the_graph(policy):
    check_native_against_python(policy, 50, "cuda")
    ours, _ = twins(device="cuda")
    ids, cache = tokens(80, 2, "cuda"), exact_cache(ours, block_size=8, policy=policy)
    want = decode_logits(ours, ids, exact_cache(ours, block_size=8, policy=in_python(policy)), 40)
    logits(ours, ids[:, :40], cache)
    step = cache.capture(ours)
    close(torch.stack([step(token) for token in ids[:, 40:].split(1, 1)], 1), want, 2e-4)
    assert [kind.sequences for kind, own in step._graphs._graphs.items() if own.graph] == [2]


def test_a_user_s_policy_decides_both_phases_and_hears_of_every_block(device):
    policy, tensors = EveryOther(), qkv(330, device)
    attention, edges = operator(device, policy=policy, prefill_chunk_size=100), [0, 100, 200, 250, *range(310, 331)]
    attention.remaining_length = 310
    got = [feed(attention, tensors, 0, 250)]
    attention.remaining_length = 60
    got += [
        feed(attention, tensors, 250, 310),
        *(feed(attention, tensors, i, i + 1, "generate") for i in range(310, 330)),
    ]
    visible = torch.ones(330, 330, dtype=torch.bool).tril()
    for begin, end in itertools.pairwise(edges):
        for block in range(0, begin // 32, 2):
            visible[begin:end, block * 32 : block * 32 + 32] = False
    q, k, v = (x[0] for x in tensors)
    close(torch.cat(got, 1)[0], reference.attention(q, k, v, visible)[0])
    assert torch.equal(policy.seen, k[:320])
    assert policy.calls == [("initialize", 2, 2, 64, 128, torch.float32, q.device), ("decoded", 9, 0)]
    facts = [
        (c.query_chunk_idx, c.num_query_chunks, c.is_prefill, len(c.query), c.total_kv_len) for c in policy.contexts
    ]
    assert facts[:4] == [(1, 4, True, 100, 200), (2, 4, True, 50, 250), (3, 4, True, 60, 310), (0, 1, False, 1, 311)]
    other = qkv(330, device)
    feed(attention, other, 40, 100)
    feed(attention, other, 100, 101, "generate")
    assert torch.equal(policy.seen, torch.cat([k[:40], other[1][0, 40:96]]))
    attention.clear_kvcache(101)
    assert policy.calls[-1] == ("reset",)


def test_one_policy_serves_several_caches_copies_and_growth(monkeypatch, device):
    monkeypatch.setattr(runner, "FIRST_BLOCKS", 2)
    ours, _ = twins(device=device)
    texts = [tokens(90, 2, device) for _ in range(2)]

    def filled(ids, policy):
        cache = exact_cache(ours, block_size=8, policy=policy)
        logits(ours, ids[:, :20], cache)
        return cache

    shared = in_python(QuestPolicy(QuestConfig(2, 0)))
    caches = [filled(ids, shared) for ids in texts]
    twin = copy.deepcopy(caches[0])
    twin.truncate(13)
    logits(ours, texts[1][:, 13:40], twin)
    for ids, cache in zip(texts, caches, strict=True):
        want = decode_logits(ours, ids[:, 20:], filled(ids, QuestPolicy(QuestConfig(2, 0))), 60)
        logits(ours, ids[:, 20:80], cache)
        step = cache.capture(ours)
        close(torch.stack([step(token) for token in ids[:, 80:].split(1, 1)], 1), want, 2e-4)
        assert cache.stats()["tokens_attended"] == 16 + 2


def test_a_phase_that_a_policy_does_not_support_is_dense():
    ours, stock = twins()
    ids, policy = tokens(1200), EveryOther()
    policy.supports_prefill = policy.supports_decode = False
    want = logits(stock, ids)[:, 1195:]
    for each in (policy, FullAttentionPolicy()):
        close(decode_logits(ours, ids, SparseCache(ours.config, kv_type="FP32", policy=each), 1195), want, 2e-4)
    assert not policy.contexts
    for options in ({"budget": 100, "policy": policy}, {"policy": create_sparse_policy("sketch", budget=100)}):
        cache = SparseCache(ours.config, **options)
        generate(ours, ids[:, :300], cache, 2)
        assert cache.stats()["tokens_attended"] == 100


def test_a_hybrid_uses_each_half_in_its_phase_and_tells_both():
    ours, _ = twins()
    manager, first = BlockMetadataManager(16, 2, 2, 64, torch.float32), EveryOther()
    policy = HybridPolicy(first, create_sparse_policy(SparsePolicyType.QUEST, topk_blocks=2, metadata_manager=manager))
    cache = exact_cache(ours, policy=policy, prefill_chunk_size=128)
    generate(ours, tokens(254), cache, 4)
    assert all(ctx.is_prefill for ctx in first.contexts) and ("decoded", 7, 1) in first.calls
    assert torch.equal(manager.get_block_metadata([7], 1)[1][0], first.keys[1, 7].amax(0))
    assert cache.stats()["tokens_attended"] == 64 + 1
    assert cache.stats()["prefill_density"] == pytest.approx(1 - 126 * 64 / (254 * 255 / 2))
    assert "EveryOther" in repr(policy) and "topk_blocks=2" in repr(policy)
    cache.reset()
    assert first.calls[-1] == ("reset",) and not manager.key_max.any()


@pytest.mark.parametrize(("answer", "error"), [([99], ValueError), (None, TypeError), ([0.0], TypeError)])
def test_a_wrong_answer_is_named_and_loses_nothing(answer, error):
    ours, stock = twins()
    ids, policy = tokens(90), SparsePolicy()
    cache = exact_cache(ours, policy=policy)
    policy.select_blocks = lambda blocks, ctx: answer if ctx.layer_id else blocks
    logits(ours, ids[:, :70], cache)
    for count in (1, 9):
        with pytest.raises(error, match="select_blocks returned"):
            logits(ours, tokens(count), cache)
    policy.select_blocks = lambda blocks, ctx: torch.tensor(blocks)
    close(decode_logits(ours, ids[:, 70:], cache, 10), logits(stock, ids)[:, 80:], 2e-4)


@pytest.mark.parametrize(
    ("make", "error", "name"),
    [
        (lambda: operator(policy=QuestPolicy), TypeError, "policy"),
        (lambda: operator(policy=QuestPolicy(), preselect_block=True), ValueError, "preselect_block"),
        (lambda: operator(policy=EveryOther(), token_step=2), ValueError, "token_step"),
        (lambda: exact_cache(twins()[0], budget=200, policy=QuestPolicy()), ValueError, "budget"),
        (lambda: QuestConfig(topk_blocks=-1), ValueError, "topk_blocks"),
        (lambda: VerticalSlashPolicy(QuestConfig()), TypeError, "config"),
        (lambda: HybridPolicy(FullAttentionPolicy(), "quest"), TypeError, "decode_policy"),
        (lambda: create_sparse_policy("best"), ValueError, "policy_type"),
        (lambda: create_sparse_policy(SparsePolicyType.QUEST, top=3), TypeError, "top"),
        (
            lambda: BlockMetadataManager(2, 1, 1, 8).update_metadata(2, 0, torch.ones(4, 1, 8), 4),
            ValueError,
            "block_id",
        ),
        (lambda: QuestPolicy().select_blocks([*range(9)], context(torch.ones(1, 1, 8))), RuntimeError, "initialize"),
    ],
)
def test_bad_arguments_are_named(make, error, name):
    with pytest.raises(error, match=name):
        make()


class Listener(SparsePolicy):
    def __init__(self):
        self.heard = []

    def on_block_offloaded(self, *arguments):
        self.heard.append(("block", *arguments))

    def on_decode_offload(self, *arguments):
        self.heard.append(("decode", *arguments))

    def reset(self):
        self.heard.append(("reset",))


def test_a_hybrid_passes_each_hook_on_once_unless_a_subclass_takes_the_blocks():
    class Taking(HybridPolicy):
        def on_block_offloaded(self, block, *rest):
            super().on_block_offloaded(-block, *rest)

    for kind, blocks in [(HybridPolicy, [("block", 1), ("decode", 2)]), (Taking, [("block", -1), ("block", -2)])]:
        policy = kind(half := Listener(), half)
        policy.on_prefill_offload(1, 0, None, 8)
        policy.on_decode_offload(2, 0, None, 8)
        policy.reset()
        assert half.heard == [*((*block, 0, None, 8) for block in blocks), ("reset",)]


@pytest.mark.parametrize(
    ("policy", "chosen"),
    [
        (StreamingLLMPolicy(StreamingLLMConfig(1, 2)), [9, 6, 5]),
        (StreamingLLMPolicy(StreamingLLMConfig(0, 0)), []),
        (StreamingLLMPolicy(StreamingLLMConfig(3, 7)), [9, 8, 7, 6, 5]),
        (VerticalSlashPolicy(VerticalSlashConfig(1, 1, 4)), [9, 5]),
        (VerticalSlashPolicy(VerticalSlashConfig(1, 1, 5)), [9, 8, 7, 6, 5]),
    ],
)
def test_a_window_policy_chooses_the_first_and_the_latest_blocks(policy, chosen):
    assert policy.select_blocks([9, 8, 7, 6, 5], None) == chosen
