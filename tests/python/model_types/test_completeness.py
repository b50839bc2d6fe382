"""A checkpoint loads rightly, or is refused in one line that has the cause."""

import json
import sys

import pytest
import torch
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from engines import build
from models import logits
from quantized import (
    PROMPTS,
    change_config,
    compress,
    config_of,
    fp8,
    from_layer,
    loaded,
    quantize,
    tensors_of,
    write_tensors,
)
from reference import close

IDS = torch.tensor(PROMPTS[:1])
UP = "model.layers.1.mlp.up_proj.weight"
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}


def refusal(folder, **how):
    with pytest.raises(ValueError) as caught:
        loaded(folder, **how)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def without(folder, start):
    write_tensors(folder, {key: x for key, x in tensors_of(folder).items() if not key.startswith(start)})


@pytest.mark.parametrize("how", [{}, {"quantization": "int8"}])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", UP),
        ("llama", "lm_head.weight"),
        ("llama", "model.norm.weight"),
        ("qwen3_moe", "model.layers.1.mlp.experts.2.up_proj"),
        ("qwen3_moe", "model.layers.1.mlp.experts.3.down_proj"),
    ],
)
def test_a_missing_weight_is_named(family, name, how, tmp_path):
    build(family).save_pretrained(tmp_path)
    without(tmp_path, name)
    assert f"it lacks {name}" in refusal(tmp_path, **how)


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.o_proj", "model.layers.1.mlp.experts.2.up_proj"])
def test_a_missing_quantized_weight_is_named(name, tmp_path):
    from_layer("awq", "qwen3_moe", tmp_path)
    without(tmp_path, name)
    assert f"quantized with awq 4-bit gemm, and cannot be loaded: it lacks {name}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 1}, "it has model.layers.1.input_layernorm.weight and 8 more, which the model would"),
        ({"intermediate_size": 64}, "down_proj.weight as [128, 128] in place of [128, 64]"),
    ],
)
def test_a_config_that_does_not_fit_its_weights(changes, cause, tmp_path):
    build("llama").save_pretrained(tmp_path)
    change_config(tmp_path, **changes)
    assert cause in refusal(tmp_path)


def test_harmless_tensors_load_and_a_bias_is_harmless_only_if_it_is_zero(tmp_path):
    (stock := build("llama")).save_pretrained(tmp_path)
    change_config(tmp_path, num_nextn_predict_layers=1)
    names = ["vision_tower.patch.weight", "mtp.fc.weight", "model.layers.2.eh_proj.weight", "model.rope.inv_freq"]
    tensors, bias = tensors_of(tmp_path) | dict.fromkeys(names, torch.ones(4)), UP.replace("weight", "bias")
    write_tensors(tmp_path, tensors | {bias: torch.zeros(128)})
    close(logits(loaded(tmp_path), IDS), logits(stock, IDS), 1e-4)
    write_tensors(tmp_path, tensors | {bias: torch.ones(128)})
    assert f"it has {bias}, which the model would ignore" in refusal(tmp_path)


def test_awq_that_scales_an_activation(tmp_path):
    from_layer("awq", "llama", tmp_path)
    write_tensors(tmp_path, tensors_of(tmp_path) | {"model.layers.0.mlp.act.scales": torch.rand(64)})
    assert "awq 4-bit gemm, and cannot be loaded: it has model.layers.0.mlp.act.scales, which" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("layer", "changes", "cause"),
    [
        ("gptq", {"rotation": "hadamard"}, "gptq 4-bit and rotation, which sparse_kv cannot apply"),
        ("gptq", {"dynamic": {".*mlp.*": {"bits": 8}}}, "gptq 4-bit, and transformers cannot load it"),
        ("awq", {"backend": "llm-awq"}, "awq 4-bit llm-awq, and transformers cannot load it"),
        ("awq", {"quant_method": "exl3"}, "exl3, which sparse_kv cannot read"),
        ("awq", {"quant_method": None}, "a format that has no quant_method"),
    ],
)
def test_settings_that_change_what_the_weights_mean(layer, changes, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gptqmodel", None)
    from_layer(layer, "llama", tmp_path)
    change_config(tmp_path, quantization_config=config_of(tmp_path)["quantization_config"] | changes)
    assert f"is quantized with {cause}" in (message := refusal(tmp_path)) and "--quantize" in message


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_nvfp4_is_named_wherever_it_is_announced(family, tmp_path):
    def store(weight):
        scales = torch.ones(len(weight), weight.shape[1] // 16).to(torch.float8_e4m3fn)
        return {"": weight[:, ::2].byte(), "_scale": scales, "_scale_2": torch.tensor(0.01)}

    quantize(build(family), tmp_path, store, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert "quantized with modelopt NVFP4, which sparse_kv cannot read; use the model" in refusal(tmp_path)
    change_config(tmp_path, quantization_config=None)
    assert "quantized in a format that its config does not name" in refusal(tmp_path)
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}
    mixed = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(mixed))
    assert "quantized with modelopt FP8 NVFP4, which" in refusal(tmp_path)
    change_config(tmp_path, quantization_config=COMPRESSED | {"config_groups": {"a": {"weights": NVFP4}}})
    assert "quantized with compressed-tensors nvfp4-pack-quantized, and" in refusal(tmp_path)


def test_nvfp4_that_its_library_reads_runs_in_the_dtype_that_the_library_needs(tmp_path):
    def scales(layer):
        layer.weight_scale.data = torch.full_like(layer.weight_scale, 1 / 16)
        layer.weight_global_scale.data = torch.ones_like(layer.weight_global_scale)

    compress(build("llama").bfloat16(), tmp_path, {"NVFP4A16": ["Linear"]}, "nvfp4-pack-quantized", scales)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded(tmp_path, dtype="auto"), IDS), logits(stock, IDS))
    message = refusal(tmp_path, dtype=torch.float32)
    assert "compressed-tensors nvfp4-pack-quantized, and transformers cannot run it in float32" in message


@pytest.mark.parametrize(
    "settings",
    [COMPRESSED | {"config_groups": ["W4A16"]}, {"quant_method": "gptq", "bits": 4, "group_size": "128"}],
)
def test_settings_of_the_wrong_type(settings, tmp_path):
    transformers.LlamaConfig(quantization_config=settings).save_pretrained(tmp_path)
    assert f"the quantization_config of {tmp_path} is malformed" in refusal(tmp_path)


def test_a_file_that_is_cut_short(tmp_path):
    build("llama").save_pretrained(tmp_path)
    (path := tmp_path / "model.safetensors").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match=r"has a damaged file of weights .*; download it again"):
        loaded(tmp_path)


def test_an_adapter_beside_the_weights_is_applied_or_refused(tmp_path):
    peft = pytest.importorskip("peft")
    (base := build("llama")).save_pretrained(tmp_path / "plain")
    stock = peft.get_peft_model(base, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    from_layer("awq", "llama", tmp_path / "awq")
    for name in ("plain", "awq"):
        stock.save_pretrained(tmp_path / name)
    close(logits(loaded(tmp_path / "plain"), IDS), logits(stock, IDS), 1e-4)
    assert "has a PEFT adapter" in refusal(tmp_path / "awq")


@pytest.fixture
def two_ranks(monkeypatch):
    """Makes this process rank 0 of two, in a group that sends nothing."""
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_tensor_parallelism_follows_the_same_rule(tmp_path, two_ranks):
    build("llama").save_pretrained(tmp_path)
    without(tmp_path, UP)
    assert f"it lacks {UP}" in refusal(tmp_path, ranks=2)
    quantize(build("llama"), tmp_path, fp8(), None)
    assert "quantized in a format that its config does not name" in refusal(tmp_path, ranks=2)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert "needs 1, since it is quantized with modelopt FP8" in refusal(tmp_path, ranks=2)


@pytest.mark.parametrize(
    ("stored", "dtype", "how"),
    [
        (torch.float32, None, {}),
        (torch.bfloat16, "auto", {}),
        (torch.float32, None, {"quantization": "int8"}),
        (torch.float32, None, {"ranks": 2}),
    ],
)
def test_a_model_goes_on_when_its_file_is_overwritten(stored, dtype, how, tmp_path, request):
    if "ranks" in how:
        request.getfixturevalue("two_ranks")
    build("llama").to(stored).save_pretrained(tmp_path)
    model, path = loaded(tmp_path, dtype=dtype, **how), tmp_path / "model.safetensors"
    weights = [x.to_local() if hasattr(x, "to_local") else x for x in model.parameters()]
    before = [x.clone() for x in weights]
    with path.open("r+b") as file:  # in place: a view would then show zeros, where a shorter file would end the tests
        file.write(bytes(path.stat().st_size))
    assert all(x.any() and torch.equal(x, old) for x, old in zip(weights, before, strict=True))
