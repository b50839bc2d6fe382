"""Checkpoints that stay in 16 bits on a CPU, or are quantized as they load."""

import copy

import pytest
import torch

import reference
from engines import assert_stock, build, cached_tokens, config_engine, folder, prompt, run
from models import exact_cache, logits
from sparse_kv import LLM
from sparse_kv.models.runner import ModelRunner
from sparse_kv.ops.packed import PackedWeight

FAMILIES = ["llama", "qwen2", "phi3", "gemma3_text", "lfm2", "qwen3_5_text", "mixtral", "gpt_oss"]


def load(path, device="cpu", **fields):
    return LLM(str(path), device=device, kvcache_block_size=256, max_num_seqs=4, **fields)


def packed(llm):
    return {name: x for name, x in llm.model.named_parameters() if isinstance(x, PackedWeight)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_the_bytes_give_float32s_answers(family, dtype, tmp_path):
    stock, prompts = build(family, tie_word_embeddings=family == "llama"), [prompt(150), prompt(7)]
    copy.deepcopy(stock).to(dtype).save_pretrained(tmp_path)
    for weight in stock.parameters():
        weight.data = weight.data.to(dtype).float()
    llm = load(tmp_path, dtype="auto")
    assert_stock(stock, prompts, run(llm, prompts))
    held = sum(getattr(x, "stored", x).nbytes for x in llm.model.parameters())
    assert llm.model.dtype == torch.float32 and held < 0.55 * sum(x.nbytes for x in stock.parameters())


@pytest.mark.parametrize(("quantization", "format"), [("int8", "Q8_0"), ("INT4", "Q4_0")])
@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_those_of_ggufs_rounding(family, quantization, format, device, caplog):
    llm, stock = config_engine(family, quantization=quantization, device=device), build(family)
    for name, weight in packed(llm).items():
        assert weight.format == ("Q8_0" if "embed" in name or "lm_head" in name else format)
        own = stock.get_parameter(name).data  # groups run along the inputs, which gpt-oss's experts have first
        own = own.mT if family == "gpt_oss" and "experts" in name else own
        own.copy_(reference.stored(own.contiguous(), weight.format))
    assert sum(x.numel() for x in packed(llm).values()) > 0.9 * sum(x.numel() for x in stock.parameters())
    assert_stock(stock, [prompt(150), prompt(7)], run(llm, [prompt(150), prompt(7)]))
    assert ("Prefer int8" in caplog.text) == (format == "Q4_0")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_quantized_graphs_in_bfloat16_equal_eager_steps(family):
    fields = {"quantization": "int4", "dtype": "bfloat16", "device": "cuda"}
    graphed, eager = config_engine(family, **fields), config_engine(family, **fields)
    own = eager._engine.executor.worker
    own._runner = ModelRunner(own.model, own.spec, own.backend, own.device)
    assert run(graphed, [prompt(100)], 20) == run(eager, [prompt(100)], 20)


def test_weights_are_packed_one_by_one_as_they_load(monkeypatch):
    left = []
    monkeypatch.setattr("sparse_kv.models.packing.Packer.finish", lambda _, model: left.extend(model.parameters()))
    config_engine(quantization="int8")
    assert left and not [x for x in left if x.dim() > 1 and not isinstance(x, PackedWeight)]


def test_a_file_from_quantized_weights_needs_them_and_one_from_full_weights_does_not(tmp_path):
    engines, ids = (
        {name: config_engine(quantization=name) for name in (None, "int8", "int4")},
        torch.tensor([prompt(300)]),
    )
    for name in (None, "int8"):
        logits(engines[name].model, ids, cache := exact_cache(engines[name].model))
        cache.save(tmp_path / str(name), model=engines[name].model, token_ids=ids)
    for name, llm in engines.items():
        assert list(llm.load_prefix(tmp_path / "None")) == prompt(300)
        if name == "int8":
            assert list(llm.load_prefix(tmp_path / "int8")) == prompt(300)
            continue
        with pytest.raises(ValueError, match=r"made with int8 weights.*--quantize int8"):
            llm.load_prefix(tmp_path / "int8")


def test_the_disk_tier_keeps_quantizations_apart(tmp_path):
    with config_engine(quantization="int4", cache_dir=tmp_path) as llm:
        run(llm, [prompt(600)])
    with config_engine(cache_dir=tmp_path) as llm:
        assert cached_tokens(llm, prompt(600)) == 0


@pytest.mark.parametrize("fields", [{"quantization": "fp8"}, {"quantization": "int8", "tensor_parallel_size": 2}])
def test_bad_quantizations_are_named(fields):
    with pytest.raises(ValueError, match="quantization"):
        load(folder(), **fields)
