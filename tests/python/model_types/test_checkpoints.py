"""Published 4-bit checkpoints stay packed, and answer as a model with their libraries' values does."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engines import assert_stock, build, prompt, run
from models import exact_cache, logits
from reference import close
from sparse_kv import LLM
from sparse_kv.models.loader import load_model
from sparse_kv.ops.packed import PackedWeight

LAYERS = Path(__file__).parents[2] / "data" / "quantized"
SQUARE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "moe_intermediate_size": 64}
PROMPTS = [prompt(70), prompt(5)]


def rewrite(folder, tensors, settings):
    save_file({key: x.clone() for key, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def from_layer(name, family, folder):
    """Writes a checkpoint whose projections are all the library's one layer. Returns the model with those values."""
    parts = load_file(LAYERS / f"{name}.safetensors")
    with safe_open(LAYERS / f"{name}.safetensors", "pt") as file:
        settings, weight = json.loads(file.metadata()["settings"]), parts.pop("weight").float()
    build(family, **SQUARE).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    stems = [key.removesuffix("weight") for key in tensors if key.endswith("_proj.weight")]
    factors = {stem: 2.0 ** (i % 3 - 1) for i, stem in enumerate(stems)}  # which tell them apart
    rewrite(folder, tensors | {stem + "weight": weight * factors[stem] for stem in stems}, None)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for stem in stems:
        del tensors[stem + "weight"]
        tensors |= {stem + end: x * factors[stem] if end == "scales" else x for end, x in parts.items()}
    rewrite(folder, tensors, settings)
    return stock


def from_compressed_tensors(model, folder, **weights):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor

    arguments = quantization.QuantizationArgs(num_bits=4, **weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", "re:.*visual.*"])
    stock = copy.deepcopy(model)
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data = torch.randint_like(layer.weight_scale, 32, 64) / 1024
            layer.weight_zero_point.data = torch.randint_like(layer.weight_zero_point, -2, 3) * (
                not arguments.symmetric
            )
            rounded = quantization.fake_quantize(layer.weight, layer.weight_scale, layer.weight_zero_point, arguments)
            stock.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return stock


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


def packed_formats(model):
    return {x.format for x in model.parameters() if isinstance(x, PackedWeight) and x.published}


def check(folder, stock, format, device):
    with LLM(folder, device=device, dtype="float32", max_num_seqs=2) as llm:
        assert_stock(stock, PROMPTS, run(llm, PROMPTS))
        assert packed_formats(llm.model) == {format}
        matrices = [x for name, x in llm.model.named_parameters() if name.endswith(("_proj", "_proj.weight"))]
        assert all(isinstance(x, PackedWeight) for x in matrices if format != "MXFP4" or x.dim() == 3)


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
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=build("qwen3_5_text").config.to_dict(), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    check(tmp_path, from_compressed_tensors(model, tmp_path, group_size=32), "Q4_0", "cpu")


def test_mxfp4(tmp_path, device):
    check(tmp_path, from_mxfp4(tmp_path), "MXFP4", device)


def loaded(folder, device, dtype):
    return load_model(str(folder), transformers.AutoConfig.from_pretrained(folder), torch.device(device), dtype)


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
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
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
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.qzeros"]
    rewrite(tmp_path, tensors, settings)
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.weight of .* is not as its quantization_config says"):
        LLM(tmp_path, device="cpu")
    with pytest.raises(ValueError, match="quantized already"):
        LLM(tmp_path, device="cpu", quantization="int8")
