"""SparseCache's steps of several tokens: questions, and transformers' assisted decoding."""

import copy

import pytest
import torch

from models import exact_cache, generate, logits, tokens, twins
from reference import close
from sparse_kv import SparseCache
from sparse_kv.attention.batch import Mode


def repetitive(count, device="cpu"):
    """Tokens so few that every answer repeats some pair of them."""
    return torch.randint(2, 10, (1, count)).to(device)


def narrow_twins(family="llama", device="cpu"):
    return twins(family, device, vocab_size=12)


def call_lengths(model):
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    return lengths


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_prompt_lookup_equals_our_own_greedy_output(family, device):
    (model, _), ids = narrow_twins(family, device), repetitive(1500, device)
    want, lengths = generate(model, ids, SparseCache(model.config), 40), call_lengths(model)
    cache = SparseCache(model.config, extend_tokens=8)
    assert torch.equal(generate(model, ids, cache, 40, prompt_lookup_num_tokens=4), want)
    assert lengths[0] == 1504 and 5 in lengths


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("options", [{"extend_tokens": 8}, {}, {"extend_tokens": 64, "budget": 24}])
def test_prompt_lookup_continues_a_cache_that_holds_part_of_the_prompt(family, options, device):
    (model, _), ids = narrow_twins(family, device), repetitive(80, device)
    cache = SparseCache(model.config, kv_type="FP32", **options)
    logits(model, ids[:, :50], cache)
    want = generate(model, ids, copy.deepcopy(cache), 20)
    assert torch.equal(generate(model, ids, cache, 20, prompt_lookup_num_tokens=4), want)
    assert cache.get_seq_length() == 99


def test_an_assistant_model_with_long_drafts_equals_our_own_greedy_output(device):
    (model, stock), ids = twins(device=device), tokens(900, device=device)
    stock.generation_config.update(num_assistant_tokens=20, assistant_confidence_threshold=0)
    want, lengths = generate(model, ids, SparseCache(model.config, 600), 50), call_lengths(model)
    assert torch.equal(
        generate(model, ids, SparseCache(model.config, 600, extend_tokens=32), 50, assistant_model=stock), want
    )
    assert 21 in lengths


@pytest.mark.parametrize("options", [{}, {"anchor_type": "QUEST"}, {"token_step": 2}])
def test_a_short_call_gives_each_token_the_logits_that_it_has_alone(options, device):
    (model, _), ids = twins(device=device), tokens(700, 2, device)
    cache = SparseCache(model.config, 64, "FP32", extend_tokens=16, **options)
    logits(model, ids[:, :684], cache)
    alone = copy.deepcopy(cache)
    want = torch.cat([logits(model, token, alone) for token in ids[:, 684:].split(1, 1)], 1)
    close(logits(model, ids[:, 684:], cache), want, 1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "qwen3_5_text"])
def test_an_extend_step_that_leaves_nothing_out_equals_the_stock_model(family, device, monkeypatch):
    monkeypatch.setattr("sparse_kv.attention.backend.AttentionBackend.short_mode", lambda *_: Mode.EXTEND)
    (model, stock), ids = twins(family, device), tokens(630, 2, device)
    cache = SparseCache(model.config, 630, "FP32", extend_tokens=30)
    logits(model, ids[:, :600], cache)
    close(logits(model, ids[:, 600:], cache), logits(stock, ids)[:, 600:], 2e-3)


def test_a_question_is_sparse_and_closer_to_dense_with_a_larger_budget(device):
    (model, stock), ids, errors = twins(device=device), tokens(1230, device=device), []
    for budget in (24, 128):
        cache = SparseCache(model.config, budget, extend_tokens=30)
        logits(model, ids[:, :1200], cache)
        errors.append((logits(model, ids[:, 1200:], cache) - logits(stock, ids)[:, 1200:]).norm())
        assert cache.stats()["prefill_density"] < 0.98
    assert 1 < errors[1] < errors[0]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"extend_tokens": 64}, 5),
        ({"extend_tokens": 64}, 30),
        ({"budget": 64}, 5),
        ({"budget": 64, "extend_tokens": 29}, 30),
        ({"budget": 200, "extend_tokens": 64}, 30),
        ({"budget": 64, "extend_tokens": 64, "dense_layer_num": 2}, 30),
    ],
)
def test_other_calls_stay_exact(options, count, device):
    (model, stock), ids = twins(device=device), tokens(900 + count, device=device)
    cache = exact_cache(model, **options)
    logits(model, ids[:, :900], cache)
    close(logits(model, ids[:, 900:], cache), logits(stock, ids)[:, 900:], 2e-3)


def test_a_file_keeps_extend_tokens(tmp_path):
    (model, _), ids = twins(), tokens(930)
    cache = SparseCache(model.config, 64, extend_tokens=32)
    logits(model, ids[:, :900], cache)
    cache.save(tmp_path / "a.skv")
    loaded, dense = (SparseCache.load(tmp_path / "a.skv", model, **more) for more in ({}, {"extend_tokens": 1}))
    want = logits(model, ids[:, 900:], cache)
    assert torch.equal(logits(model, ids[:, 900:], loaded), want)
    assert not torch.allclose(logits(model, ids[:, 900:], dense), want, atol=1e-2)


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1025, ValueError), (2.0, TypeError), (None, TypeError)])
def test_a_bad_extend_tokens_is_named(value, error):
    with pytest.raises(error, match="extend_tokens"):
        SparseCache(twins()[0].config, extend_tokens=value)
