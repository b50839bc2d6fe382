"""FP8 checkpoints stay in 8 bits, and answer as a model with their values does."""

import json

import pytest
import torch
import transformers

from engines import build
from models import exact_cache, logits
from quantized import (
    GEMMA_EXPERTS,
    PROMPTS,
    check,
    compress,
    fp8,
    loaded,
    packed_formats,
    quantize,
    tensors_of,
    write_tensors,
)
from reference import close
from sparse_kv import SparseCache
from sparse_kv.cache.io.identity import ModelIdentity
from sparse_kv.models.quantization import is_quantized

BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 64]}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
IDS = torch.tensor(PROMPTS[:1])


def by_blocks(stock, folder, split=True):
    return quantize(stock, folder, fp8((32, 64), "_scale_inv"), BLOCKS, split)


@pytest.mark.parametrize(
    ("family", "sizes", "split"),
    [
        ("llama", {"intermediate_size": 96}, True),  # its last blocks are short
        ("qwen3_moe", {}, True),
        ("gemma4_text", GEMMA_EXPERTS, True),
        ("qwen3_5_moe_text", {}, False),
    ],
)
def test_scales_by_block(family, sizes, split, tmp_path, device):
    check(tmp_path, by_blocks(build(family, **sizes), tmp_path, split), "FP8", device)


def test_scales_by_tensor_that_only_modelopts_own_file_announces(tmp_path, device):
    stock = quantize(build("llama"), tmp_path, fp8(), None)
    unused = ["model.layers.0.mlp.up_proj.input_scale", "model.layers.1.self_attn.k_proj.k_scale"]
    write_tensors(tmp_path, tensors_of(tmp_path) | dict.fromkeys(unused, torch.tensor(0.5)))
    assert not is_quantized(str(tmp_path), stock.config)
    with pytest.raises(ValueError, match=r"quantized in a format that its config does not name: .*weight_scale"):
        loaded(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    assert is_quantized(str(tmp_path), stock.config)
    check(tmp_path, stock, "FP8", device)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_scales_by_tensor_channel_and_block(preset, tmp_path):
    def calibrate(layer):
        layer.weight_scale.data = (1 + 3 * torch.rand_like(layer.weight_scale)) / 400

    model = build("llama", intermediate_size=256)
    stock = compress(model, tmp_path, {preset: ["Linear"]}, "float-quantized", calibrate)
    ours = loaded(tmp_path)
    assert packed_formats(ours) == {"FP8"}
    close(logits(ours, IDS), logits(stock, IDS), 1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_it_is_the_model_that_transformers_dequantizes_and_takes_its_caches(family, tmp_path, device):
    by_blocks(build(family, moe_intermediate_size=128), tmp_path)
    how = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True), "dtype": torch.bfloat16}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sparse_kv", **how)
    ours = loaded(tmp_path, device, torch.bfloat16)
    assert all(torch.equal(x.clone().cpu(), theirs.get_parameter(name)) for name, x in ours.named_parameters())
    assert sum(getattr(x, "stored", x).nbytes for x in ours.parameters()) < 0.8 * theirs.get_memory_footprint()
    assert ModelIdentity(ours).weights == ModelIdentity(theirs).weights  # which a disk tier's key holds
    logits(theirs, IDS, cache := exact_cache(theirs))
    cache.save(tmp_path / "a.skv")
    assert SparseCache.load(tmp_path / "a.skv", ours).get_seq_length() == IDS.shape[1]


def test_fused_experts_that_are_stored_with_their_inputs_first(tmp_path):
    stock = build("qwen3_5_moe_text", moe_intermediate_size=96)
    quantize(stock, tmp_path, fp8((32, 32), "_scale_inv"), BLOCKS | {"weight_block_size": [32, 32]}, split=False)
    write_tensors(tmp_path, {key: x.mT if ".experts." in key else x for key, x in tensors_of(tmp_path).items()})
    check(tmp_path, stock, "FP8")


def test_blocks_that_are_narrower_than_our_groups_keep_their_values(tmp_path):
    settings = BLOCKS | {"weight_block_size": [16, 16]}
    stock = quantize(build("llama"), tmp_path, fp8((16, 16), "_scale_inv"), settings)
    close(logits(loaded(tmp_path, dtype=torch.float32), IDS), logits(stock, IDS), 1e-4)


@pytest.mark.parametrize(
    ("end", "spoil", "cause"),
    [
        ("_scale_inv", None, "it needs one tensor of scales"),
        ("_scale_inv", lambda x: x[:3], "it has 3 scales for 128 values, in blocks of 32"),
        ("", lambda x: torch.full_like(x, torch.nan), "it has values that are not finite"),
    ],
)
def test_a_weight_that_is_not_as_the_config_says_is_named(end, spoil, cause, tmp_path):
    by_blocks(build("llama"), tmp_path)
    tensors, key = tensors_of(tmp_path), "model.layers.1.mlp.up_proj.weight"
    part = tensors.pop(key + end)
    write_tensors(tmp_path, tensors | ({key + end: spoil(part)} if spoil else {}))
    with pytest.raises(ValueError, match=f"{key} of .* for fp8: {cause}"):
        loaded(tmp_path)
