"""Writing tiny checkpoints as quantizers do, each beside a stock model that has the values which it stands for."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from engines import assert_stock, build, prompt, run
from sparse_kv import LLM
from sparse_kv.models.loader import load_model
from sparse_kv.ops.packed import PackedWeight

LAYERS = Path(__file__).parents[1] / "data" / "quantized"
SQUARE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "moe_intermediate_size": 64}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
PROMPTS = [prompt(70), prompt(5)]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def tensors_of(folder):
    return {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    copies = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def rewrite(folder, tensors, settings):
    write_tensors(folder, tensors)
    change_config(folder, quantization_config=settings)


def from_layer(name, family, folder, ends=("_proj.weight",)):
    """Writes a checkpoint whose projections are all the library's one layer. Returns the model with those values."""
    parts = load_file(LAYERS / f"{name}.safetensors")
    with safe_open(LAYERS / f"{name}.safetensors", "pt") as file:
        settings, weight = json.loads(file.metadata()["settings"]), parts.pop("weight").float()
    build(family, **SQUARE).save_pretrained(folder)
    tensors = tensors_of(folder)
    stems = [key.removesuffix("weight") for key in tensors if key.endswith(ends)]
    factors = {stem: 2.0 ** (i % 3 - 1) for i, stem in enumerate(stems)}  # which tell them apart
    rewrite(folder, tensors | {stem + "weight": weight * factors[stem] for stem in stems}, None)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for stem in stems:
        del tensors[stem + "weight"]
        tensors |= {stem + end: x * factors[stem] if end == "scales" else x for end, x in parts.items()}
    rewrite(folder, tensors, settings)
    return stock


def compress(model, folder, schemes, format, calibrate):
    """Has compressed-tensors write a model, whose layers `calibrate` gives their scales. Returns it as rounded."""
    library = pytest.importorskip("compressed_tensors")
    quantization, stock = library.quantization, copy.deepcopy(model)
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=["lm_head", "re:.*visual.*"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
            how = layer.weight_scale, getattr(layer, "weight_zero_point", None), layer.quantization_scheme.weights
            stock.get_submodule(name).weight.data = quantization.fake_quantize(layer.weight, *how)
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return stock


def quantize(stock, folder, store, settings, split=True):
    """Writes a model whose projections `store` has rounded in place, and turned into tensors by their names' ends.

    With `split`, each expert's projections are matrices of their own.
    """
    stock.config.save_pretrained(folder)
    tensors = {}
    for key, x in stock.state_dict().items():
        stem, _, own = key.rpartition(".")
        if not key.endswith(("_proj", "_proj.weight")) or "visual" in key or "vision" in key:
            tensors[key] = x
            continue
        matrices = {key: x}
        if x.dim() == 3 and split:
            names = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]
            parts = zip(names, x.chunk(len(names), 1), strict=True)
            matrices = {f"{stem}.{i}.{name}.weight": each for name, part in parts for i, each in enumerate(part)}
        tensors |= {name + end: part for name, matrix in matrices.items() for end, part in store(matrix).items()}
    rewrite(folder, tensors, settings)
    return stock


def fp8(block=None, end="_scale"):
    """A `store` of E4M3 codes, with a scale for each block of rows and columns, or else for the tensor."""

    def store(weight):
        (rows, columns), (height, width) = weight.shape[-2:], block or weight.shape[-2:]
        scales = (1 + 3 * torch.rand(*weight.shape[:-2], -(-rows // height), -(-columns // width))) / 400
        each = scales[..., torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
        codes = (weight / each).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * each)
        return {"": codes, end: scales if block else scales[..., 0, 0]}

    return store


def loaded(folder, device="cpu", dtype=None, **how):
    return load_model(str(folder), transformers.AutoConfig.from_pretrained(folder), torch.device(device), dtype, **how)


def packed_formats(model):
    return {x.format for x in model.parameters() if isinstance(x, PackedWeight) and x.published}


def check(folder, stock, format, device="cpu"):
    """The engine answers as the stock model does, and keeps the projections in this format."""
    with LLM(folder, device=device, dtype="float32", max_num_seqs=2) as llm:
        assert_stock(stock, PROMPTS, run(llm, PROMPTS))
        assert packed_formats(llm.model) == {format}
        matrices = [x for name, x in llm.model.named_parameters() if name.endswith(("_proj", "_proj.weight"))]
        assert all(isinstance(x, PackedWeight) for x in matrices if format != "MXFP4" or x.dim() == 3)
