"""Sharing spare memory among sequences. Where no kernel runs, the states lie in host memory."""

import importlib.util

import pytest
import torch

from operator_rig import feed, operator, qkv
from sparse_kv.core import native
from sparse_kv.core.options import CacheOptions, Shape
from sparse_kv.core.pool import new_pool
from sparse_kv.core.store import BlockStore
from sparse_kv.gpu.device import Device
from sparse_kv.gpu.hot_rows import HotBudget
from sparse_kv.gpu.state import GpuSequenceState
from sparse_kv.gpu.transfer import Transfer

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sparse_kv._cuda"), reason="needs a build with nvcc")
LIMIT, LAYERS, HOST = 40e6, 2, torch.device("cpu")
SKETCH = {"anchor_type": "SKETCH", "block_selection_mode": "SEPARATE", "kv_type": "Q8_0", "block_size": 128}


def new_store(**changes):
    return BlockStore(
        Shape(LAYERS, 2, 4, 64), CacheOptions(**SKETCH, budget=512, gpu_cache_gb=LIMIT / 1e9, **changes), 0
    )


def new_states(count, **changes):
    """Empty states that share one budget."""
    store = new_store(**changes)
    budget = HotBudget(store, HOST)
    return [GpuSequenceState(store, HOST, budget) for _ in range(count)]


def reserve(state, length, prefill=False, **how):
    for layer in range(LAYERS):
        state.reserve(layer, length, torch.float32, prefill=prefill, **how)
        state.lengths[layer] = length
    return state


def turn(state, length):
    """Makes room for a prompt, and then for the steps that follow it."""
    return reserve(reserve(state, length, prefill=True), length)


def hot_rows(state):
    return [state.hot.sets(layer) * native.cuda().HOT_WAYS for layer in state.hot.words]


def test_spare_memory_is_taken_after_the_prompt_and_only_up_to_the_whole_cache():
    state = reserve(*new_states(1), 20_000, prefill=True)
    assert max(hot_rows(state)) < 20_000 / 2 and not state.has_room_in_all()
    assert hot_rows(reserve(state, 20_000)) == [24_992] * LAYERS and state.has_room_in_all()
    assert state.hot.to_preload == state.hot.preloaded.keys() == set(range(LAYERS))


def test_a_later_turn_keeps_what_is_hot():
    state = turn(*new_states(1), 20_000)
    slots, buffers = dict(state.slots), list(state.hot.words.values())
    assert turn(state, 20_500).slots == slots and list(map(id, state.hot.words.values())) == list(map(id, buffers))


def test_a_sequence_gives_way_to_a_newcomer_and_grows_again_when_that_has_gone():
    first, second = new_states(2)
    assert 0.9 * LIMIT < turn(first, 100_000).bytes() <= LIMIT
    turn(second, 100_000)
    assert not first.hot.words and not first.has_room_in_all()
    assert 0.9 * LIMIT < reserve(first, 100_000).bytes() + second.bytes() <= LIMIT
    del second
    assert 0.9 * LIMIT < reserve(first, 100_001).bytes() <= LIMIT


def test_a_prompt_that_needs_their_memory_frees_the_hot_rows():
    state = turn(*new_states(1, low_memory=True), 20_000)
    assert len(hot_rows(state)) == LAYERS
    assert not hot_rows(reserve(state, 20_100, prefill=True, frees_hot_rows=True)) and not state.has_room_in_all()
    assert [(slot.hot, slot.hot_sets) for slot in state.slots.values()] == [(0, 0)] * LAYERS


def test_the_kernels_get_a_slot_s_fields_in_their_own_order():
    slot = turn(*new_states(1), 1000).slots[0]._replace(blocks=(1, 2, 3))
    words = [slot.progress, slot.rows, slot.sketch, slot.tiles, slot.hot, slot.hot_sets, 1, 2, 3]
    assert native.cuda().slot_words(slot) == words and len(words) == native.cuda().SLOT_WORDS
    with pytest.raises(TypeError, match="named tuple"):
        native.cuda().slot_words(tuple(slot))


@pytest.mark.gpu
def test_every_whole_block_is_preloaded_before_the_first_step():
    attention = operator("cuda", layers=1, max_seq_len=21000, topk=2, gpu_cache_gb=LIMIT / 1e9, **SKETCH)
    tensors = qkv(20001, "cuda")
    feed(attention, tensors, 0, 20000)
    feed(attention, tensors, 20000, 20001, "generate")
    (state,) = attention._sequences[0].gpu.values()
    assert state.hot.preloaded == {0: 20_000 // 128} and not state.hot.to_preload


@pytest.mark.gpu
def test_no_step_points_at_what_a_sequence_freed_for_a_newcomer():
    store, workers, where = new_store(), new_pool("threads", 1), torch.device("cuda", 0)
    gpu = Device(store, workers, Transfer(store, workers, where), where)
    first, second = turn(gpu.new_state(), 100_000), gpu.new_state()
    second.lengths = [100_000] * LAYERS
    for layer in range(LAYERS):
        gpu.allocate(layer, [first, second], torch.float32)
        assert all(state.slots[layer].hot == state.hot.words[layer].data_ptr() for state in (first, second))
    assert 0.9 * LIMIT < first.bytes() + second.bytes() <= LIMIT
