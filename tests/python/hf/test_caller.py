"""A prepared model tells its cache what a bare SparseCache must read from the stack."""

import copy
import inspect
import sys

import pytest
import torch

from models import decode_logits, exact_cache, generate, logits, tokens, twins
from reference import close
from sparse_kv import SparseCache, prepare
from sparse_kv.hf import caller, last_layer


@pytest.fixture
def no_frames(monkeypatch):
    """Fails the test if sparse_kv asks for a stack frame, or for a tensor's version to learn that a call has ended."""
    get_frame = sys._getframe

    def outside(name):
        assert not get_frame(2).f_globals["__name__"].startswith("sparse_kv"), f"sparse_kv called {name}"

    monkeypatch.setattr(sys, "_getframe", lambda depth=0: outside("_getframe") or get_frame(depth + 1))
    monkeypatch.setattr(inspect, "currentframe", lambda: outside("currentframe") or get_frame(1))
    monkeypatch.setattr(inspect, "stack", lambda *args, stack=inspect.stack: outside("stack") or stack(*args))
    monkeypatch.setattr(last_layer, "_version", lambda _: pytest.fail("sparse_kv read a tensor's version"))


def test_a_bare_cache_does_read_frames(no_frames):
    model = twins()[0]
    with pytest.raises(AssertionError, match="sparse_kv called currentframe"):
        logits(model, tokens(5), exact_cache(model))


@pytest.mark.parametrize("family", ["llama", "lfm2", "gemma4_text"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 4}])
def test_a_prepared_model_generates_without_frames(family, options, no_frames, device):
    stock, ids = twins(family, device)[1], tokens(20, device=device).repeat(1, 4)
    model = prepare(copy.deepcopy(stock), budget=None, kv_type="FP32")
    assert torch.equal(generate(model, ids, **options), generate(stock, ids, num_beams=options.get("num_beams", 1)))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("drafter", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_on_a_filled_sparse_cache_need_no_frames(family, drafter, no_frames):
    model, assistant = prepare(twins(family, vocab_size=12)[1]), prepare(twins(vocab_size=12)[1])
    ids, cache = torch.randint(2, 10, (1, 300)), SparseCache(model.config, 64, "FP32", extend_tokens=32)
    logits(model, ids[:, :250], cache)
    want = generate(model, ids, copy.deepcopy(cache), 20)
    drafting = {drafter: assistant if drafter == "assistant_model" else 4}
    assert torch.equal(generate(model, ids, cache, 20, **drafting), want) and cache.get_seq_length() == 319


@pytest.mark.parametrize("beams", [1, 2])
def test_saving_and_checking_a_prompt_need_no_frames(beams, no_frames, tmp_path):
    stock, ids = twins()[1], tokens(40)
    model = prepare(copy.deepcopy(stock))
    logits(model, ids[:, :30], cache := exact_cache(model))
    cache.save(tmp_path / "a.skv", token_ids=ids[:, :30])
    cache, other = SparseCache.load(tmp_path / "a.skv", model), ids.index_fill(1, torch.tensor(7), 1)
    cache.batch_repeat_interleave(beams)
    with pytest.raises(ValueError, match=r"truncate\(7\)"):
        generate(model, other, cache, num_beams=beams)
    assert torch.equal(generate(model, ids, cache, num_beams=beams), generate(stock, ids, num_beams=beams))


@pytest.mark.parametrize("count", [1, 5])
def test_a_prepared_call_that_stops_after_its_last_recurrent_layer_is_undone(count, no_frames):
    def interrupt(*_):
        raise KeyboardInterrupt

    stock, ids = twins("lfm2")[1], tokens(30)
    model = prepare(copy.deepcopy(stock))
    decode_logits(model, ids[:, :21], cache := exact_cache(model), 20)
    with model.lm_head.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        logits(model, tokens(count), cache)
    assert cache.get_seq_length() == 21
    close(decode_logits(model, ids[:, 21:], cache, 1), logits(stock, ids)[:, 22:], 5e-4)


def test_the_stack_shows_the_model_the_prompt_and_each_draft():
    """This fails when transformers renames the methods or the local variables that `read_stack` reads."""
    model, ids, seen = twins(vocab_size=12)[0], torch.randint(2, 10, (1, 200)), []

    def note(_, inputs):
        seen.append((caller.read_stack(), cache.get_seq_length(), inputs[0].shape[1]))

    model.get_input_embeddings().register_forward_pre_hook(note)
    generate(model, ids, cache := exact_cache(model), 20, prompt_lookup_num_tokens=4)
    assert seen[0][0].draft == (200, 4) and len(seen) > 1
    assert all(found.draft == (cached + 1, count - 1) for found, cached, count in seen[1:])
    assert all(found.models == (model.model, model) and torch.equal(found.prompt, ids) for found, *_ in seen)
    assert caller.read_stack() == caller.Caller()


def test_a_decode_step_shows_in_the_version_of_the_last_layers_state():
    """This fails when transformers writes that state in a way that `LastLayerWatch` cannot see."""
    model = twins("lfm2")[0]
    logits(model, tokens(9), cache := exact_cache(model))
    lengths = []
    model.model.layers[-1].register_forward_pre_hook(lambda *_: lengths.append(cache.get_seq_length()))
    model.model.layers[-1].register_forward_hook(lambda *_: lengths.append(cache.get_seq_length()))
    logits(model, tokens(1), cache)
    assert lengths == [9, 10]
