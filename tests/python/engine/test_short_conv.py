"""The short convolution, its metadata, and LFM2 in the engine."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engines import assert_stock, config_engine, drain, greedy, passes, prompt, run, tokens_read
from sparse_kv import ShortConvAttentionBackend, ShortConvAttentionMetadata


def metadata(counts, pasts, slots, **changes):
    batch = {
        "num_reqs": len(counts),
        "num_actual_tokens": sum(counts),
        "query_start_loc": torch.tensor([0, *counts]).cumsum(0),
        "num_computed_tokens_cpu": torch.tensor(pasts),
        "block_table_tensor": torch.tensor([[slot, 99] for slot in slots]),
    }
    builder = ShortConvAttentionBackend.get_builder_cls()(None, ["conv"], None, torch.device("cpu"))
    return builder.build(0, SimpleNamespace(**batch | changes))


@pytest.mark.parametrize(
    ("counts", "split", "begun"),
    [
        ([1, 1, 1], (0, 0, 3, 3), None),
        ([1, 4, 1], (2, 5, 1, 1), [False, True]),
        ([2, 1, 1], (3, 4, 0, 0), [True, False, True]),
    ],
)
def test_everything_from_the_first_longer_request_is_a_prefill(counts, split, begun):
    got = metadata(counts, [5, 0, 2], [7, 3, 4])
    assert isinstance(got, ShortConvAttentionMetadata) and got.state_indices_tensor.tolist() == [7, 3, 4]
    assert (got.num_prefills, got.num_prefill_tokens, got.num_decodes, got.num_decode_tokens) == split
    assert (got.has_initial_states if begun is None else got.has_initial_states.tolist()) == begun
    assert got.query_start_loc.diff().tolist() == counts
    assert got.nums_dict is got.cu_seqlen is got.batch_ptr is got.token_chunk_offset_ptr is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query_start_loc", [0, 3, 2]),
        ("query_start_loc", [0, 3]),
        ("num_computed_tokens_cpu", [0]),
        ("block_table_tensor", [[1]]),
    ],
)
def test_a_batch_that_does_not_add_up_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        metadata([1, 2], [0, 0], [0, 1], **{name: torch.tensor(value)})


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_any_split_into_steps_equals_one_pass(family):
    llm = config_engine(family)

    @settings(max_examples=15)
    @given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.lists(st.integers(1, 28), min_size=3, max_size=3))
    def check(limits, lengths):
        prompts, finished = [prompt(length, seed) for seed, length in enumerate(lengths)], {}
        numbers = [llm.add_request(ids, greedy(3)) for ids in prompts]
        for limit in itertools.takewhile(lambda _: not llm.is_finished(), itertools.cycle(limits)):
            llm._engine.scheduler.max_tokens = limit
            finished.update(llm.step()[0])
        assert_stock(family, prompts, [finished[number] for number in numbers])

    check()


def test_lfm2_mixes_decodes_with_prompts_across_chunk_borders(device):
    llm, prompts = (
        config_engine("lfm2", max_num_batched_tokens=23, device=device),
        [prompt(n) for n in (5, 60, 2, 1, 47)],
    )
    assert_stock("lfm2", prompts, run(llm, prompts, 12))


def test_a_slot_is_cleared_for_a_new_prompt_of_one_token(device):
    llm, prompts = config_engine("lfm2", max_num_seqs=1, device=device), [prompt(20), prompt(1), prompt(1, 1)]
    assert_stock("lfm2", prompts, run(llm, prompts))


def test_a_slot_is_cleared_when_the_step_limit_leaves_a_new_prompt_one_token():
    llm, prompts = config_engine("lfm2", max_num_seqs=2, max_num_batched_tokens=10), [prompt(9), prompt(3)]
    run(llm, [prompt(4), prompt(5)])
    with passes(llm) as seen:
        assert_stock("lfm2", prompts, run(llm, prompts))
    assert seen[0].cu_seqlens_q.tolist() == [0, 1, 10]


def test_short_chunks_continue_a_state():
    llm, ids = config_engine("lfm2"), prompt(35)
    number, read = llm.add_request(ids, greedy(6)), []
    for limit in (20, 1, 1, 1, 1, 1, 1, 2, 7):
        llm._engine.scheduler.max_tokens = limit
        read.append(llm.step()[1])
    assert read == [20, 1, 1, 1, 1, 1, 1, 2, 7]
    assert_stock("lfm2", [ids], [drain(llm)[number]])


@pytest.mark.parametrize(("length", "count", "limit"), [(300, 2, 999), (300, 2, 128), (250, 12, 999)])
def test_a_shared_prefix_restores_the_state(length, count, limit, device):
    llm = config_engine("lfm2", max_num_batched_tokens=limit, kvcache_block_size=1024, device=device)
    whole = prompt(length) + run(llm, [prompt(length)], count)[0]
    for more in (1, 2, 7):
        ids = whole[:256] + prompt(more)
        number = llm.add_request(ids, greedy(5))
        assert llm.step()[1] == more
        assert_stock("lfm2", [ids], [drain(llm)[number]])


def test_two_lfm2_prompts_in_one_batch_share_256_tokens():
    llm, prompts = config_engine("lfm2"), [prompt(256) + prompt(more) for more in (30, 2)]
    with passes(llm) as seen:
        assert_stock("lfm2", prompts, run(llm, prompts, 5))
    assert tokens_read(seen) == 286 + 2 + 2 * 4
