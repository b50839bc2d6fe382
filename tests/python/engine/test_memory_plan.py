"""The memory plan, which is a pure function."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse_kv.engine.memory_plan import GpuProfile, MemoryProfile, plan_memory
from sparse_kv.engine.options import EngineOptions

MIB, GIB, K = 1 << 20, 1 << 30, 1024
BLOCK = 256 * 70_000


def gpu(free, state=0, **changes):
    """Roughly an 8B model's needs. A sequence has a sketch, and hot rows that grow with the root of its length."""
    return GpuProfile(
        24 * GIB,
        free,
        step_bytes=lambda tokens, low: tokens * 120_000 + (64 if low else 256) * MIB,
        sequence_bytes=lambda length, low: 40 * MIB + 3 * state + 5000 * length + math.isqrt(length) * MIB // (1 + low),
        buffer_bytes=lambda length, low: 100 * length,
        graph_bytes=lambda tokens: tokens * MIB,
        block_bytes=2 * BLOCK,
    )._replace(**changes)


def plan(card=None, length=1024 * K, host=128 * GIB, state=0, may_shorten=True, **options):
    return plan_memory(EngineOptions(**options), MemoryProfile(length, may_shorten, 8192, host, BLOCK, state, card))


@given(
    st.integers(0, 20 * GIB),
    st.integers(1, 2048 * K),
    st.sampled_from([0, MIB, 150 * MIB]),
    st.integers(1, 64),
    st.sampled_from([0, None]),
)
def test_all_that_a_plan_allows_fits_together(free, length, state, sequences, blocks):
    card = gpu(free, state)
    try:
        own = plan(card, length, state=state, max_num_seqs=sequences, num_gpu_blocks=blocks)
    except MemoryError:
        assert free < GIB
        return
    low, kept = own.low_memory, own.device_blocks * card.block_bytes
    step = card.step_bytes(own.step_tokens, own.small_pieces) + card.buffer_bytes(own.max_model_len, own.small_pieces)
    step += card.graph_bytes(max(own.sequences, own.draft_tokens + 1)) + own.draft_tokens * state
    assert step + max(own.gpu_state_budget, own.gpu_spare_bytes) + kept <= free
    assert step + card.sequence_bytes(own.max_model_len, low) + kept <= free
    assert own.host_blocks * BLOCK + own.checkpoints * state <= 0.8 * 128 * GIB
    assert 1 <= own.max_model_len <= min(length, own.host_tokens) and 1 <= own.sequences <= sequences


def test_a_shorter_card_costs_speed_first_then_the_heads_precision_and_then_tokens():
    plans = [plan(gpu(free * MIB, head_saving=300 * MIB)) for free in range(8000, 5000, -20)]
    stages = [(own.step_tokens, own.low_memory, own.int4_head, own.max_model_len == 1024 * K) for own in plans]
    assert list(dict.fromkeys(stages)) == [
        (8192, False, False, True),
        (2048, False, False, True),
        (1024, False, False, True),
        (1024, True, False, True),
        (512, True, False, True),
        (512, True, True, True),
        (512, True, False, False),
    ]


def test_a_lowered_context_is_the_longest_that_fits_and_one_that_was_set_is_refused():
    length = plan(gpu(3 * GIB)).max_model_len
    assert plan(gpu(3 * GIB), length, may_shorten=False).max_model_len == length
    with pytest.raises(MemoryError, match=r"one sequence needs 0 MiB more.*--context"):
        plan(gpu(3 * GIB), length + 1, may_shorten=False)


def test_requests_that_may_never_come_take_no_spare_memory_from_the_first():
    alone, shared = (plan(gpu(8 * GIB), 128 * K, max_num_seqs=count) for count in (1, 32))
    assert shared.sequences == 32 and shared.gpu_spare_bytes > 0.99 * alone.gpu_spare_bytes > 5 * GIB


def test_drafts_of_a_hybrid_keep_to_a_twentieth_of_the_card():
    drafts = [plan(gpu(20 * GIB, size), 8 * K, state=size).draft_tokens for size in (0, 150 * MIB, GIB, 3 * GIB)]
    assert drafts == [15, 7, 1, 0]


def test_a_hybrid_gives_up_its_drafts_before_its_hot_rows():
    plans = [plan(gpu(free * MIB, 150 * MIB), 256 * K, state=150 * MIB) for free in range(6000, 2400, -20)]
    stages = [(own.draft_tokens, own.small_pieces, own.low_memory) for own in plans]
    assert list(dict.fromkeys(stages)) == [(7, False, False), (7, True, False), (0, True, False), (0, True, True)]


def test_long_steps_take_what_is_left_beside_the_longest_sequence_and_its_hot_rows():
    card = {
        "hot_bytes": lambda length, low: math.isqrt(length) * MIB,
        "long_step_bytes": lambda tokens, low: 60_000 * tokens,
    }
    plans = [plan(gpu(int(free * GIB), **card)) for free in (6.6, 7.5, 9, 20)]
    assert [(own.step_tokens, own.long_step_tokens) for own in plans] == [
        (2048, 16384),
        (8192, 16384),
        (8192, 32768),
        (8192, 65536),
    ]
    for own in plans:
        long = 60_000 * (own.long_step_tokens - own.step_tokens) + own.gpu_retained_bytes
        assert own.gpu_step_bytes + own.gpu_sequence_bytes - GIB + long == own.gpu_free
    assert plan(gpu(20 * GIB, **card), 128 * K).long_step_tokens == plan(gpu(20 * GIB)).long_step_tokens == 0


def test_fewer_requests_run_at_once_where_their_graph_copies_gigabytes_of_experts():
    card = gpu(8 * GIB, graph_bytes=lambda tokens: tokens * 180 * MIB)
    assert plan(card, 8 * K, speculative_tokens=0).sequences == 16


@pytest.mark.parametrize("state", [0, 20 * MIB])
def test_cache_gb_bounds_the_blocks_and_the_checkpoints_together(state):
    own = plan(state=state, cache_gb=10)
    assert 9.5e9 < own.host_blocks * BLOCK + own.checkpoints * state <= 10e9
    assert own.max_model_len == own.host_tokens
    assert plan(host=GIB, cache_gb=10).host_blocks == GIB // BLOCK
    with pytest.raises(MemoryError, match=r"--cache-gb allows 0\.01"):
        plan(state=state, cache_gb=0.01)
