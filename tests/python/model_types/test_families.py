"""The main families past the point where decoding is sparse, and what only some of them have."""

import copy
import sys
import types

import pytest
import torch
import transformers

import reference
from engines import assert_stock, build, config_engine, prompt, run
from models import decode_logits, exact_cache, generate, logits, tokens, twins
from reference import close
from sparse_kv import LLM, SparseCache, prepare
from sparse_kv.models import linear_attention
from sparse_kv.ops import block_sparse
from sparse_kv.ops.pattern import Pattern
from sparse_kv.ops.prefill import AttentionParams

NEW = ["gpt_oss", "gemma4_text", "gemma3n_text"]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "qwen3_5_text", *NEW])
def test_sparse_steps_past_1024_tokens_stay_near_stock(family, device):
    """Random weights spread attention evenly, where no selection can do well, so their scores are made larger."""
    ours, stock = twins(family, device)
    for module in (x for model in (ours, stock) for x in model.modules() if hasattr(x, "scaling")):
        module.scaling *= 4
    ids = tokens(1330, 1, device)
    want, cache = logits(stock, ids, use_cache=False)[:, 1324:], SparseCache(ours.config, 700, "FP32")
    got = decode_logits(ours, ids, cache, 1324)
    assert (got - want).norm() < 0.03 * want.norm() and cache.stats()["max_tokens_attended"] == 700


@pytest.mark.parametrize("family", NEW)
@pytest.mark.parametrize("fields", [{}, {"sparse_policy": "SKETCH", "budget": 4000, "speculative_tokens": 4}])
def test_batches_chunks_and_drafts_in_the_engine_equal_stock(family, fields, device, caplog):
    llm = config_engine(family, device=device, max_num_batched_tokens=300, kv_type="FP32", **fields)
    prompts = [prompt(700), prompt(3), list(range(2, 256))]
    assert_stock(family, prompts, run(llm, prompts, 20))
    assert_stock(family, [prompts[2][1:]], run(llm, [prompts[2][1:]], 20))
    assert "without a CUDA graph" not in caplog.text and "cannot be fused" not in caplog.text


def test_gemma_4_stores_only_its_full_layers_and_their_heads_reach_512(device, tmp_path):
    ours, stock = twins("gemma4_text", device, global_head_dim=512, use_bidirectional_attention="vision")
    ids, cache = tokens(300, 1, device), exact_cache(ours)
    close(decode_logits(ours, ids[:, :295], cache, 290), logits(stock, ids)[:, 290:295], 5e-4)
    assert cache._session.backend.cache.shape.layers == 2 and cache._session.backend.cache.shape.head_dim == 512
    cache.save(tmp_path / "a.skv")
    assert torch.equal(generate(ours, ids, SparseCache.load(tmp_path / "a.skv", ours)), generate(stock, ids))


def test_learned_sinks_count_in_an_extend_step_and_with_no_cache(device):
    ours, stock = twins("gpt_oss", device)
    ids, cache = tokens(1330, 1, device), SparseCache(ours.config, 96, "FP32", extend_tokens=32)
    for model in (ours, stock):  # the sink takes nearly all of the full layer's attention, whichever rows are chosen
        model.model.layers[1].self_attn.sinks.data.fill_(16)
    want = logits(stock, ids)
    close(logits(ours, ids[:, :50]), want[:, :50], 5e-4)
    logits(ours, ids[:, :1300], cache)
    assert (logits(ours, ids[:, 1300:], cache) - want[:, 1300:]).norm() < 0.01 * want[:, 1300:].norm()
    assert cache.stats()["prefill_density"] < 1


def test_learned_sinks_count_under_a_sparse_pattern(device):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    (q, k, v), sinks = torch.randn(3, 384, 2, 64).to(device, dtype), torch.tensor([4.0, 6.0], device=device)
    pattern = Pattern(0, 384, torch.ones(2, 3, 3, dtype=torch.bool, device=device).tril(-1))
    pieces = [(k[:256], v[:256]), (k[256:], v[256:])]
    out, lse = reference.attention(q, k, v)
    got = block_sparse.attend(q, pattern, pieces, AttentionParams(0.125, sinks=sinks), True)
    close(got, out * (lse.exp() / (lse.exp() + sinks.exp()))[..., None], 2e-3)


def with_image(device):
    text = build(
        "qwen3_5_text", rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    )
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config=vision | {"patch_size": 2}, image_token_id=1
    )
    stock = transformers.AutoModelForImageTextToText.from_config(config).eval().to(device)
    ids = tokens(48, 1, device)
    ids[:, 5:21] = 1
    image = {"pixel_values": torch.randn(64, 24, device=device), "image_grid_thw": torch.tensor([[1, 8, 8]]).to(device)}
    return stock, ids, lambda end: image | {"mm_token_type_ids": (ids[:, :end] == 1).long()}


def ours_of(stock):
    model = copy.deepcopy(stock)
    model.set_attn_implementation({"text_config": "sparse_kv"})
    return model


def test_positions_after_an_image_hold_in_a_captured_step_and_a_saved_file(device, tmp_path):
    stock, ids, image = with_image(device)
    ours, fresh, prepared = ours_of(stock), ours_of(stock), prepare(copy.deepcopy(stock), budget=None, kv_type="FP32")
    want, cache = logits(stock, ids, **image(48)), exact_cache(ours)
    logits(ours, ids[:, :40], cache, **image(40))
    cache.save(tmp_path / "a.skv", token_ids=ids[:, :40])
    for model, each in [(ours, cache), (fresh, SparseCache.load(tmp_path / "a.skv", fresh))]:
        step = each.capture(model)
        close(torch.stack([step(token) for token in ids[:, 40:].split(1, 1)], 1), want[:, 40:], 5e-4)
    answer = generate(stock, ids, **image(48))
    assert torch.equal(generate(fresh, ids, SparseCache.load(tmp_path / "a.skv", fresh)), answer)
    assert torch.equal(generate(prepared, ids, **image(48)), answer)
    stock.save_pretrained(tmp_path)
    with LLM(tmp_path, device=device) as llm:
        for load in (llm.load_prefix, lambda path: SparseCache.load(path, llm.model)):
            with pytest.raises(ValueError, match="holds an image"):
                load(tmp_path / "a.skv")


def test_a_hybrid_on_a_cpu_does_without_the_kernels_of_a_gpu(monkeypatch):
    def for_gpus(*args, **kwargs):
        raise RuntimeError("this kernel needs a GPU")

    stock, ids = twins("qwen3_5_text")[1], tokens(20)
    want, code = generate(stock, ids), sys.modules[type(stock).__module__]
    for name in linear_attention.RULES:
        rule = types.FunctionType(for_gpus.__code__, {})
        rule.__wrapped__ = getattr(code, name)
        monkeypatch.setattr(code, name, rule)
    monkeypatch.setattr(linear_attention, "has_kernels", lambda: True)
    monkeypatch.setattr(linear_attention, "_with_reference_rules", linear_attention._with_reference_rules.__wrapped__)
    assert torch.equal(generate(prepare(stock, budget=None, kv_type="FP32"), ids), want)
