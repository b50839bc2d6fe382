"""`prepare`, and the fused step, against the unmodified model."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

import engines
import sparse_kv
from models import FAMILIES, HYBRIDS, exact_cache, generate, logits, tokens, twins
from reference import close
from sparse_kv.hf import decode_step
from sparse_kv.hf.session import Session
from sparse_kv.models import forward, fusion, hook
from sparse_kv.models.runner import ModelRunner

EXACT = {"budget": None, "kv_type": "FP32"}


def prepared(family="llama", device="cpu", options=EXACT, **changes):
    """A prepared model, and its unmodified twin. Norms get weights that tell their conventions apart."""
    stock = twins(family, device, **changes)[1]
    for name, weight in stock.named_parameters():
        if "norm" in name:
            weight.data.add_(0.2 * torch.randn_like(weight))
    return sparse_kv.prepare(copy.deepcopy(stock), **options), stock


def passes(model):
    """The tokens of each call of the decoder, from now on."""
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    return seen


def fused(model):
    return {type(x).__name__ for x in model.modules() if hasattr(x, "_sparse_kv_fused")}


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, "qwen3_moe"])
def test_generate_equals_stock_and_no_class_changes(family, device, caplog):
    (model, stock), ids = prepared(family, device), tokens(70, device=device)
    assert torch.equal(generate(model, ids), generate(stock, ids))
    close(logits(model, ids, exact_cache(model)), logits(stock, ids), 2e-4)
    assert any(name.endswith("RMSNorm") for name in fused(model)) and not fused(stock)
    assert ("Qwen3_5RMSNormGated" in fused(model)) == (family == "qwen3_5_text")
    usual_rotary = family not in ("gpt_oss", "gemma4_text")
    assert any(name.endswith("Attention") for name in fused(model)) == usual_rotary
    assert "cannot be fused" not in caplog.text
    assert stock.config._attn_implementation == "eager" and "generate" not in vars(stock)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_padded_batches_beams_and_samples_equal_stock(family, options, device):
    ids, mask, answers = tokens(30, 2, device), torch.ones(2, 30, dtype=torch.int64, device=device), []
    mask[0, :9] = 0
    for model in prepared(family, device):
        torch.manual_seed(3)
        answers.append(generate(model, ids, attention_mask=mask, **options))
    assert torch.equal(*answers)


def test_each_call_gets_a_new_cache_with_the_options_or_keeps_its_own(device):
    (model, stock), ids = prepared(device=device, options={"budget": 100}), tokens(600, device=device)
    outputs = [generate(model, ids, return_dict_in_generate=True) for _ in range(2)]
    first, second = (x[forward.cache_keyword()] for x in outputs)
    assert first is not second and first.stats()["tokens_attended"] == 100 and second.get_seq_length() == 611
    for cache in (exact_cache(model), transformers.DynamicCache(config=model.config)):
        assert torch.equal(generate(model, ids, cache), generate(stock, ids)) and cache.get_seq_length() == 611


def test_prompts_go_in_chunks_and_steps_replay_a_graph(device, monkeypatch):
    monkeypatch.setitem(forward.CHUNKS, device.type, 256)
    (model, stock), ids = prepared(device=device), tokens(780, device=device)
    seen = passes(model)
    assert torch.equal(generate(model, ids, count=20), generate(stock, ids, count=20))
    assert seen[:3] == [256, 256, 268] and len(seen) == (22 if device.type == "cpu" else 5)


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_every_step_goes_to_the_graph_runner_whatever_the_last_layer_is(family, monkeypatch):
    """The eager runner takes the graph runner's place, since a CPU has no graphs."""

    class Runner(ModelRunner):
        def run(self, batch, token_ids):
            lengths.append(batch.entries[0].past_len)
            return super().run(batch, token_ids)

    (model, stock), ids, lengths = prepared(family), tokens(20), []
    monkeypatch.setattr(decode_step, "GraphRunner", Runner)
    monkeypatch.setattr(Session, "replayable", lambda *_: True)
    first = generate(model, ids, cache := exact_cache(model), 5)
    assert torch.equal(first, generate(stock, ids, count=5)) and lengths == [20, 21, 22, 23]
    ids = torch.cat([first, ids], 1)
    assert torch.equal(generate(model, ids, cache, 3), generate(stock, ids, count=3)) and lengths[4:] == [45, 46]


@pytest.mark.gpu
def test_a_model_whose_last_layer_is_recurrent_replays_a_graph():
    (model, stock), ids = prepared("lfm2", "cuda"), tokens(70, device="cuda")
    seen = passes(model)
    assert torch.equal(generate(model, ids, count=20), generate(stock, ids, count=20))
    assert seen == [70, 1, 1]  # the prompt, one eager step, and the capture


def test_a_later_turn_and_prompt_lookup_continue_a_cache(device):
    (model, stock), ids = prepared(device=device), tokens(20, device=device).repeat(1, 5)
    first = generate(model, ids, cache := exact_cache(model, extend_tokens=8))
    ids = torch.cat([first, ids[:, :30]], 1)
    assert torch.equal(generate(model, ids, cache, prompt_lookup_num_tokens=4), generate(stock, ids))


def test_a_pipeline_and_a_config_without_a_cache_work():
    model, stock = prepared(use_cache=False)
    seen, text = passes(model), "".join(map(chr, range(0x110, 0x130)))
    ours, theirs = (
        transformers.pipeline("text-generation", x, tokenizer=engines.tokenizer(), device="cpu")(
            text, max_new_tokens=4, do_sample=False
        )
        for x in (model, stock)
    )
    assert ours == theirs and seen == [32, 1, 1, 1]


def test_a_16_bit_model_on_a_cpu_computes_in_float32():
    half, ids = twins()[1].bfloat16(), tokens(80)
    stock, model = copy.deepcopy(half).float(), sparse_kv.prepare(half, **EXACT)
    close(logits(model, ids, exact_cache(model)), logits(stock, ids), 2e-4)
    assert model.lm_head.weight.stored.dtype == torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fusing_in_16_bits_is_as_close_to_float32_as_stock(dtype):
    exact, ids = twins("qwen3", "cuda")[1], tokens(100, device="cuda")
    model, stock = sparse_kv.prepare(copy.deepcopy(exact).to(dtype)), copy.deepcopy(exact).to(dtype)
    ours, theirs = ((x - logits(exact, ids)).norm() for x in (logits(model, ids), logits(stock, ids)))
    assert len(fused(model)) == 2 and ours < 1.1 * theirs


def test_a_prepared_model_can_be_copied_changed_saved_and_freed(device, tmp_path):
    (model, stock), ids = prepared(device=device), tokens(20, device=device)
    twin, before, other = copy.deepcopy(model), generate(stock, ids), twins(device=device)[1]
    model.load_state_dict(other.state_dict())
    assert torch.equal(generate(model, ids), generate(other, ids)) and torch.equal(generate(twin, ids), before)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert torch.equal(generate(loaded, ids), generate(other, ids))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_packed_model_saves_its_own_weights(tmp_path):
    half = twins()[1].bfloat16()
    want = copy.deepcopy(half.state_dict())
    sparse_kv.prepare(half).save_pretrained(tmp_path)
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(got[name].float(), weight.float()) for name, weight in want.items())


def test_gradients_still_flow(device):
    models, ids = prepared(device=device), tokens(20, device=device)
    for model in models:
        model(ids, labels=ids).loss.backward()
    close(*(x.model.layers[0].self_attn.k_proj.weight.grad for x in models), 1e-4)


def test_a_failed_fusion_is_undone(monkeypatch, caplog):
    monkeypatch.setattr(fusion, "_norm_class", lambda kind, *_: type("Broken", (kind,), {"forward": None}))
    (model, stock), ids = prepared(), tokens(20)
    assert torch.equal(generate(model, ids), generate(stock, ids))
    assert not fused(model) and "cannot be fused" in caplog.text


def test_other_conventions_are_left_alone():
    (model, stock), ids = prepared("cohere"), tokens(20)  # it rotates neighbouring channels, and centres its norms
    assert torch.equal(generate(model, ids), generate(stock, ids)) and not fused(model)


def test_bad_input_leaves_the_model_as_it_was():
    model = twins()[1]
    with pytest.raises(TypeError, match="can generate"):
        sparse_kv.prepare(model.model)
    with pytest.raises(ValueError, match="kv_type"):
        sparse_kv.prepare(model, kv_type="Q3")
    with pytest.raises(ValueError, match="gpu_cache_gb"):
        sparse_kv.prepare(model, gpu_cache_gb=-1)
    assert model.config._attn_implementation == "eager" and not fused(model)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_a_model_that_is_refused_after_the_passes_is_as_it_was(family, monkeypatch):
    def refuse(model, _):
        assert fused(model) and model.dtype == torch.float32
        raise ValueError("refused")

    model, ids = twins(family)[1].bfloat16(), tokens(20)
    want, weights, experts = logits(model, ids), list(model.parameters()), model.get_experts_implementation()
    monkeypatch.setattr("sparse_kv.models.passes.probe", refuse)
    with pytest.raises(ValueError, match="refused"):
        sparse_kv.prepare(model)
    assert model.config._attn_implementation == "eager" and model.get_experts_implementation() == experts
    assert list(map(id, model.parameters())) == list(map(id, weights)) and not fused(model)
    assert torch.equal(logits(model, ids), want)


def test_undoing_the_engines_passes_leaves_no_forward_behind(monkeypatch):
    def refuse(model, _):
        replaced.extend(x for x in model.modules() if "forward" in vars(x))
        raise ValueError("refused")

    replaced = []
    monkeypatch.setattr("sparse_kv.models.passes.probe", refuse)
    with pytest.raises(ValueError, match="refused"):
        engines.engine("lfm2", quantize="int8", device="cpu")
    assert {type(x).__name__ for x in replaced} == {"Linear", "Lfm2ShortConv"}
    assert not any("forward" in vars(x) for x in replaced)


def test_our_attention_without_our_cache_warns_once(caplog):
    hook._warn_of_no_cache.cache_clear()
    model = twins()[0]
    generate(model, tokens(5), exact_cache(model))
    assert not caplog.text
    generate(model, tokens(5))
    assert caplog.text.count("without a SparseCache") == 1
