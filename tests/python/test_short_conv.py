"""The short convolution, its metadata, and LFM2 in the engine."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engines import assert_stock, drain, engine, greedy, passes, prompt, run, tokens_read
from sparse_kv import ShortConvAttentionBackend, ShortConvAttentionMetadata
from sparse_kv.ops.convolution import causal_convolution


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


@given(st.integers(1, 4), st.lists(st.lists(st.integers(1, 7), min_size=3, max_size=3), min_size=1, max_size=4))
def test_any_split_into_steps_equals_one_convolution(width, steps):
    x, weight, bias = torch.randn(3, 28, 5), torch.randn(5, width), torch.randn(5)
    want = torch.conv1d(x.mT.double(), weight[:, None].double(), bias.double(), padding=width - 1, groups=5).mT
    slots, states, pasts = [2, 0, 3], torch.zeros(4, width - 1, 5), [0, 0, 0]
    states[slots[next((i for i, count in enumerate(steps[0]) if count > 1), 3) :]] = torch.nan  # prefills ignore these
    for counts in steps:
        spans = [(b, slice(past, past + count)) for b, (past, count) in enumerate(zip(pasts, counts, strict=True))]
        got = causal_convolution(
            torch.cat([x[span] for span in spans]), weight, bias, states, metadata(counts, pasts, slots)
        )
        torch.testing.assert_close(got.double(), torch.cat([want[span] for span in spans]), atol=1e-5, rtol=0)
        pasts = [span.stop for _, span in spans]


def test_lfm2_mixes_decodes_with_prompts_across_chunk_borders(device):
    llm, prompts = engine("lfm2", max_num_batched_tokens=23, device=device), [prompt(n) for n in (5, 60, 2, 1, 47)]
    assert_stock("lfm2", prompts, run(llm, prompts, 12))


def test_a_slot_is_cleared_for_a_new_prompt_of_one_token(device):
    llm, prompts = engine("lfm2", max_num_seqs=1, device=device), [prompt(20), prompt(1), prompt(1, 1)]
    assert_stock("lfm2", prompts, run(llm, prompts))


def test_a_slot_is_cleared_when_the_step_limit_leaves_a_new_prompt_one_token():
    llm, prompts = engine("lfm2", max_num_seqs=2, max_num_batched_tokens=10), [prompt(9), prompt(3)]
    run(llm, [prompt(4), prompt(5)])
    with passes(llm) as seen:
        assert_stock("lfm2", prompts, run(llm, prompts))
    assert seen[0].cu_seqlens_q.tolist() == [0, 1, 10]


def test_short_chunks_continue_a_state():
    llm, ids = engine("lfm2"), prompt(35)
    number, read = llm.add_request(ids, greedy(6)), []
    for limit in (20, 1, 1, 1, 1, 1, 1, 2, 7):
        llm._scheduler._most_tokens = limit
        read.append(llm.step()[1])
    assert read == [20, 1, 1, 1, 1, 1, 1, 2, 7]
    assert_stock("lfm2", [ids], [drain(llm)[number]])


@pytest.mark.parametrize(("length", "count", "limit"), [(300, 2, 999), (300, 2, 128), (250, 12, 999)])
def test_a_shared_prefix_restores_the_state(length, count, limit, device):
    llm = engine("lfm2", max_num_batched_tokens=limit, kvcache_block_size=1024, device=device)
    whole = prompt(length) + run(llm, [prompt(length)], count)[0]
    for more in (1, 2, 7):
        ids = whole[:256] + prompt(more)
        number = llm.add_request(ids, greedy(5))
        assert llm.step()[1] == more
        assert_stock("lfm2", [ids], [drain(llm)[number]])


def test_two_lfm2_prompts_in_one_batch_share_256_tokens():
    llm, prompts = engine("lfm2"), [prompt(256) + prompt(more) for more in (30, 2)]
    with passes(llm) as seen:
        assert_stock("lfm2", prompts, run(llm, prompts, 5))
    assert tokens_read(seen) == 286 + 2 + 2 * 4
