"""SparseCache on models with layers that are not attention, with experts, and with quantized weights."""

import copy
import weakref

import pytest
import torch
import transformers

import sparse_kv.hf.session
from models import HYBRIDS, decode_logits, exact_cache, generate, logits, tokens, twins
from reference import close

TOLERANCE = 5e-4
MAIN = ["lfm2", "qwen3_5_text", "gemma4_text"]


@pytest.mark.parametrize("family", [*HYBRIDS, "qwen3_moe", "gemma3n_text"])
def test_chunks_steps_and_padded_generation_equal_stock(family, device):
    ours, stock = twins(family, device)
    ids, cache = tokens(40, 2, device), exact_cache(ours)
    got = [logits(ours, chunk, cache) for chunk in ids.split([1, 19, 1, 1, 1, 2, 7, 8], 1)]
    close(torch.cat(got, 1), logits(stock, ids), TOLERANCE)
    mask = torch.ones_like(ids)
    mask[0, :20] = 0
    want = generate(stock, ids, count=4, attention_mask=mask)
    assert torch.equal(generate(ours, ids, exact_cache(ours), 4, attention_mask=mask), want)


@pytest.mark.parametrize("family", MAIN)
def test_one_document_serves_many_questions_and_copies(family, device, monkeypatch):
    monkeypatch.setattr(sparse_kv.hf.session, "MAX_CHECKPOINTS", 4)
    ours, stock = twins(family, device)
    document, cache = tokens(66, 1, device), exact_cache(ours)
    with torch.inference_mode():
        for chunk in document.split(11, 1):
            logits(ours, chunk, cache)
    for each, length in [(cache, 9), (cache, 1), (copy.deepcopy(cache), 2)]:
        ids = torch.cat([document, tokens(length, 1, device)], 1)
        assert torch.equal(generate(ours, ids, each, 4), generate(stock, ids, count=4))
        with pytest.raises(ValueError, match=r"length is 60.* 66"):
            each.truncate(60)
        assert each.get_seq_length() == 66 + length + 3
        each.truncate(66)
    session = weakref.ref(each._session)
    del each
    assert session() is None
    cache.reset()
    ids = tokens(8, 3, device)
    close(decode_logits(ours, ids, cache, 1), logits(stock, ids)[:, 1:], TOLERANCE)


@pytest.mark.parametrize("family", MAIN)
def test_a_call_that_is_refused_or_stops_leaves_the_state_as_it_was(family, device):
    ours, stock = twins(family, device)
    ids, cache = tokens(30, 1, device), exact_cache(ours, max_seq_len=30)
    decode_logits(ours, ids[:, :21], cache, 20)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(ValueError, match="4 axes"):
        logits(ours, ids[:, :1], cache, attention_mask=torch.ones(1, 1, 1, 22, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match="max_seq_len"):
        logits(ours, ids, cache)
    for layer in ours.model.layers[1:]:
        with layer.register_forward_pre_hook(interrupt):
            for count in (5, 1):
                with pytest.raises(KeyboardInterrupt):
                    logits(ours, tokens(count, 1, device), cache)
    close(decode_logits(ours, ids[:, 21:], copy.deepcopy(cache), 1), logits(stock, ids)[:, 22:], TOLERANCE)


@pytest.mark.parametrize("family", MAIN)
def test_beams_and_the_captured_step_equal_stock(family, device):
    ours, stock = twins(family, device)
    ids, cache = tokens(30, 2, device), exact_cache(ours)
    assert torch.equal(generate(ours, ids, cache, 4, num_beams=3), generate(stock, ids, count=4, num_beams=3))
    cache.reset()
    step = cache.capture(ours)
    logits(ours, ids[:, :25], cache)
    for _ in range(2):
        got = torch.stack([step(token) for token in ids[:, 25:].split(1, 1)], 1)
        close(got, logits(stock, ids)[:, 25:], TOLERANCE)
        cache.truncate(25)


@pytest.mark.parametrize("family", MAIN)
def test_prompt_lookup_equals_greedy_wherever_stock_allows_it(family):
    ours, stock = twins(family)
    ids = torch.arange(2, 256)[None]  # so that every new token has a draft
    try:
        want = generate(stock, ids, count=6, prompt_lookup_num_tokens=3)
    except ValueError:
        with pytest.raises(ValueError, match=r"stateful|cropped"):
            generate(ours, ids, exact_cache(ours), 6, prompt_lookup_num_tokens=3)
    else:
        assert torch.equal(generate(ours, ids, exact_cache(ours), 6, prompt_lookup_num_tokens=3), want)


def test_only_attention_layers_are_stored_and_their_budget_holds():
    ours, _ = twins("lfm2")
    cache = exact_cache(ours, budget=96)
    generate(ours, tokens(300), cache, 3)
    assert cache._session.backend.cache.store.shape.layers == 2
    assert cache.stats()["max_tokens_attended"] == 96


def test_a_model_with_four_bit_weights_equals_stock(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    twins()[1].save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    ours, stock = (
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=quantization, attn_implementation=name, device_map="cpu"
        )
        for name in ("sparse_kv", "eager")
    )
    assert isinstance(ours.model.layers[0].self_attn.k_proj, bitsandbytes.nn.Linear4bit)
    ids = tokens(40)
    want = decode_logits(stock, ids, transformers.DynamicCache(config=stock.config), 36)
    # On CPUs with bfloat16 instructions it multiplies in that type, which magnifies any rounding.
    assert (decode_logits(ours, ids, exact_cache(ours), 36) - want).norm() < 0.01 * want.norm()
