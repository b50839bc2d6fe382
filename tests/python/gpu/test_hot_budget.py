"""Sharing spare memory among sequences. This is bookkeeping, so host memory stands in for a GPU's."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch

from sparse_kv.core import native
from sparse_kv.core.options import CacheOptions, Shape
from sparse_kv.core.store import BlockStore
from sparse_kv.gpu import device, streams

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sparse_kv._cuda"), reason="needs a build with nvcc")
LIMIT, LAYERS = 40e6, 2


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(streams, "scope", lambda _: contextlib.nullcontext())
    for owner, name in [
        (device, "Scratch"),
        (device, "Decoder"),
        (torch.cuda, "current_stream"),
        (torch.cuda, "Stream"),
    ]:
        monkeypatch.setattr(owner, name, mock.MagicMock())
    options = CacheOptions(
        anchor_type="SKETCH",
        block_selection_mode="SEPARATE",
        kv_type="Q8_0",
        budget=512,
        block_size=128,
        gpu_cache_gb=LIMIT / 1e9,
    )
    transfer = mock.Mock(final_blocks=lambda length: length // 128, images=lambda *_: ())
    store = BlockStore(Shape(LAYERS, 2, 4, 64), options, 0)
    return device.Device(store, mock.Mock(), transfer, torch.device("cpu"))


def read(gpu, state, length):
    """Makes room as a prefill does."""
    for layer in range(LAYERS):
        state.reserve(layer, length, torch.float32, prefill=True)
        state.lengths[layer] = length
    return state


def preload(gpu, state):
    gpu.preload(mock.Mock(listed=[mock.Mock(length=lambda layer: state.lengths[layer])]), state)
    return state


def hot_rows(state):
    return [sets * native.cuda().HOT_WAYS for sets, _ in state._hot.values()]


def test_spare_memory_is_taken_after_the_prompt_and_only_up_to_the_whole_cache(gpu):
    state = read(gpu, gpu.new_state(), 20_000)
    assert max(hot_rows(state)) < 20_000 / 2
    assert hot_rows(preload(gpu, state)) == [24_992] * LAYERS and not state.to_preload and state.has_room_in_all()
    assert state._preloaded == dict.fromkeys(range(LAYERS), 20_000 // 128)


def test_a_later_turn_keeps_what_is_hot(gpu):
    state = preload(gpu, read(gpu, gpu.new_state(), 20_000))
    slots = dict(state.slots)
    assert preload(gpu, read(gpu, state, 20_500)).slots == slots


def test_a_sequence_gives_way_to_a_newcomer_and_no_step_points_at_what_it_freed(gpu):
    first, second = preload(gpu, read(gpu, gpu.new_state(), 100_000)), gpu.new_state()
    assert 0.9 * LIMIT < first.bytes() <= LIMIT
    second.lengths = [100_000] * LAYERS
    for layer in range(LAYERS):
        gpu.allocate(layer, [first, second], torch.float32)
        assert all(state.slots[layer][4] == state._hot[layer][1].data_ptr() for state in (first, second))
    assert 0.9 * LIMIT < first.bytes() + second.bytes() <= LIMIT
