"""Published 4-bit checkpoints stay packed, and answer as a model with their libraries' values does."""

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engines import assert_stock, build, run
from models import exact_cache, logits
from quantized import (
    GEMMA_EXPERTS,
    PROMPTS,
    change_config,
    check,
    compress,
    config_of,
    from_layer,
    loaded,
    packed_formats,
    quantize,
    rewrite,
    tensors_of,
    write_tensors,
)
from reference import close
from sparse_kv import LLM
from sparse_kv.ops.packed import PackedWeight

VISION = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128}
W4A16 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"W4A16": ["Linear"]}}


def int4(group, with_shape=True):
    """A `store` of symmetric 4-bit codes, which compressed-tensors packs."""
    pack = pytest.importorskip("compressed_tensors.compressors").pack_to_int32

    def store(weight):
        columns = weight.shape[-1]
        scales = torch.randint(32, 64, (*weight.shape[:-1], -(-columns // group))) / 1024
        each = scales[..., torch.arange(columns) // group]
        codes = (weight / each).round().clamp(-8, 7)
        weight.copy_(codes * each)
        words = pack(codes.flatten(0, -2).to(torch.int8), 4).unflatten(0, codes.shape[:-1])
        return {"_packed": words, "_scale": scales} | ({"_shape": torch.tensor(weight.shape)} if with_shape else {})

    return store


def from_compressed_tensors(model, folder, **weights):
    asymmetric = weights.get("symmetric") is False

    def calibrate(layer):
        layer.weight_scale.data = torch.randint_like(layer.weight_scale, 32, 64) / 1024
        layer.weight_zero_point.data = torch.randint_like(layer.weight_zero_point, -2, 3) * asymmetric

    schemes = {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}}
    return compress(model, folder, schemes, "pack-quantized", calibrate)


def from_mxfp4(folder):
    """gpt-oss's layout, with the values that transformers reads from it."""
    stock = build("gpt_oss", intermediate_size=96)
    tensors = stock.state_dict()
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors[key].shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors.pop(key).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    stock.save_pretrained(folder)
    rewrite(folder, tensors, {"quant_method": "mxfp4"})
    return stock


@pytest.mark.parametrize(
    ("name", "family", "format"),
    [
        ("awq", "llama", "Q4_Z"),
        ("awq", "qwen3_moe", "Q4_Z"),
        ("gptq", "qwen3_moe", "Q4_0"),
        ("gptq_reordered", "llama", "Q4_Z"),
        ("gptq_v2", "llama", "Q4_Z"),
    ],
)
def test_awq_and_gptq(name, family, format, tmp_path, device):
    check(tmp_path, from_layer(name, family, tmp_path), format, device)


@pytest.mark.parametrize(
    ("weights", "format"),
    [({"group_size": 64}, "Q4_0"), ({"group_size": 32, "symmetric": False}, "Q4_Z"), ({"strategy": "channel"}, "Q4_0")],
)
def test_compressed_tensors(weights, format, tmp_path, device):
    check(tmp_path, from_compressed_tensors(build("llama"), tmp_path, **weights), format, device)


def test_the_text_side_of_a_quantized_multimodal_hybrid(tmp_path):
    config = transformers.Qwen3_5Config(text_config=build("qwen3_5_text").config.to_dict(), vision_config=VISION)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    check(tmp_path, from_compressed_tensors(model, tmp_path, group_size=32), "Q4_0", "cpu")


@pytest.mark.parametrize("split", [True, False])
def test_gemma_4s_experts_one_by_one_or_fused(split, tmp_path, device):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    settings = W4A16 | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    config = transformers.Gemma4Config(text_config=build("gemma4_text", **GEMMA_EXPERTS).config.to_dict())
    config.tie_word_embeddings = False
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    stock.model.language_model.load_state_dict(build("gemma4_text", **GEMMA_EXPERTS).model.state_dict())
    check(tmp_path, quantize(stock, tmp_path, int4(32, with_shape=split), settings, split), "Q4_0", device)


def test_a_preset_scheme_in_the_text_config_with_a_short_last_group(tmp_path):
    text = build("qwen3_5_text", intermediate_size=192).config.to_dict()
    config = transformers.Qwen3_5Config(text_config=text, vision_config=VISION)
    stock = quantize(transformers.AutoModelForImageTextToText.from_config(config).eval(), tmp_path, int4(128), None)
    change_config(tmp_path, text_config=config_of(tmp_path)["text_config"] | {"quantization_config": W4A16})
    check(tmp_path, stock, "Q4_0")


def test_gptq_whose_rules_by_module_are_empty(tmp_path):
    stock = from_layer("gptq", "qwen3_moe", tmp_path, ("gate_proj.weight", "up_proj.weight", "down_proj.weight"))
    rules = {"lm_head": {}, "model.embed_tokens": {}, "-:.*attn.*": {}}
    change_config(tmp_path, quantization_config=config_of(tmp_path)["quantization_config"] | {"dynamic": rules})
    model, ids = loaded(tmp_path), torch.tensor(PROMPTS[:1])
    assert packed_formats(model) == {"Q4_0"}
    close(logits(model, ids), logits(stock, ids), 1e-4)


def test_mxfp4(tmp_path, device):
    check(tmp_path, from_mxfp4(tmp_path), "MXFP4", device)


def test_every_cpu_kernel_reads_the_values(isa, tmp_path):
    stock = from_mxfp4(tmp_path / "a").model.layers[0].mlp.experts.down_proj[1]
    packed = loaded(tmp_path / "a", "cpu", None).model.layers[0].mlp.experts.down_proj[1]
    weight = from_layer("awq", "llama", tmp_path / "b").model.layers[0].mlp.up_proj.weight
    zeroed = loaded(tmp_path / "b", "cpu", None).model.layers[0].mlp.up_proj.weight
    assert torch.equal(packed.unpack(), stock) and torch.equal(zeroed.unpack(), weight)
    for x in torch.randn(100, 96).split([1, 5, 20, 74]):
        close(x @ packed, x.double() @ stock.double(), 1e-5)
        close(functional.linear(x[:, :64], zeroed), x[:, :64].double() @ weight.double().T, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_gpu_multiplies_each_token_by_its_expert_with_no_copy(dtype, tmp_path, monkeypatch):
    stocks = from_mxfp4(tmp_path / "a"), from_layer("awq", "qwen3_moe", tmp_path / "b")
    models = [loaded(tmp_path / name, "cuda", dtype) for name in "ab"]
    monkeypatch.setattr(PackedWeight, "unpack", None)
    x, ids = torch.randn(40, 1, 96, device="cuda", dtype=dtype), torch.randint(4, (40,), device="cuda")
    (transposed, plain), ours = ([m.model.layers[0].mlp.experts.down_proj for m in each] for each in (stocks, models))
    close(torch.bmm(x, ours[0][ids]), x.cpu().double() @ transposed[ids.cpu()].double(), 0.03)
    x = x[:, :, :64].mT
    close(torch.bmm(ours[1][ids], x), plain[ids.cpu()].double() @ x.cpu().double(), 0.03)


def test_a_16_bit_checkpoint_stays_packed_on_a_cpu_and_its_cache_moves_between_devices(tmp_path, device):
    stock = from_layer("awq", "llama", tmp_path)
    change_config(tmp_path, dtype="float16")
    model, ids = loaded(tmp_path, "cpu", "auto"), torch.tensor(PROMPTS[:1])
    assert packed_formats(model) == {"Q4_Z"} and model.lm_head.weight.format == "FP16"
    close(logits(model, ids, cache := exact_cache(model)), logits(stock, ids), 0.02)
    cache.save(tmp_path / "a.skv")
    assert type(cache).load(tmp_path / "a.skv", loaded(tmp_path, device, "auto")).get_seq_length() == 70
    from_layer("gptq_v2", "llama", tmp_path / "other")
    with pytest.raises(ValueError, match="the weights differ"):
        type(cache).load(tmp_path / "a.skv", loaded(tmp_path / "other", device, "auto"))


def test_bitsandbytes_runs_in_the_engine_through_its_library(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    build("llama").save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, device_map="cpu")
    stock.save_pretrained(tmp_path / "nf4")
    with LLM(tmp_path / "nf4", device="cpu") as llm:
        assert isinstance(llm.model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
        assert_stock(stock, PROMPTS[:1], run(llm, PROMPTS[:1], 2))


def test_a_checkpoint_that_is_not_as_its_config_says_is_named(tmp_path):
    from_layer("awq", "llama", tmp_path)
    tensors = tensors_of(tmp_path)
    del tensors["model.layers.1.mlp.up_proj.qzeros"]
    write_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.weight of .* is not as its quantization_config says"):
        LLM(tmp_path, device="cpu")
    with pytest.raises(ValueError, match="quantized already"):
        LLM(tmp_path, device="cpu", quantization="int8")
