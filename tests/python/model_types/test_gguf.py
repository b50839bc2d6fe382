"""Models in GGUF files, against the unmodified transformers models that they were written from."""

import functools
import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import engines
import gguf_files
import models
from commands import run_command
from gguf_files import FAMILIES, stock, write
from sparse_kv import LLM, load
from sparse_kv.cache.io.identity import ModelIdentity
from sparse_kv.documents.model import DocumentModel
from sparse_kv.engine.model import read_config
from sparse_kv.evaluation.reference import load_stock
from sparse_kv.models.loader import load_model
from sparse_kv.ops.packed import PackedWeight

EXACT = {"device": "cpu", "kv_type": None, "budget": "dense", "context": 2048}


def loaded(path, device="cpu", dtype=torch.float32, **how):
    return load_model(str(path), read_config(str(path)), torch.device(device), dtype, **how)


def assert_logits(model, expected):
    model.set_attn_implementation("eager")
    ids = models.tokens(40)
    got = models.logits(model, ids.to(model.device), use_cache=False).cpu()
    torch.testing.assert_close(got, models.logits(expected, ids, use_cache=False), atol=1e-3, rtol=0)


def unpacked(model):
    """Turns each packed weight into its values, so that a comparison does not depend on how a kernel rounds."""
    for module in model.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, PackedWeight):
                module._parameters[name] = torch.nn.Parameter(weight.unpack().contiguous())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_its_source(family, tmp_path, device, caplog):
    model = loaded(write(tmp_path / "a.gguf", family), device)
    large = [x for name, x in model.named_parameters() if x.dim() > 1 and min(x.shape[-2:]) >= 64]
    assert large and {getattr(x, "format", "").removesuffix("_GGML") for x in large} == {"Q8_0"}
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == stock(family).config.tie_word_embeddings
    assert "are ignored" not in caplog.text
    assert_logits(unpacked(model), stock(family))


@pytest.mark.parametrize(
    ("family", "kind"), [("granitemoehybrid", "F32"), ("qwen3_5_moe_text", "BF16"), ("gpt_oss", "F16")]
)
def test_the_engine_answers_as_the_source_does(family, kind, tmp_path):
    prompts = [engines.prompt(30)]
    with load(write(tmp_path / "a.gguf", family, kind), **EXACT) as llm:
        answers = engines.run(llm, prompts, 4)
    engines.assert_stock(stock(family), prompts, answers)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "MXFP4"])
def test_a_matrix_has_the_values_that_gguf_reads(kind, tmp_path):
    weight, ggml = stock("qwen3").lm_head.weight.detach().numpy(), gguf.GGMLQuantizationType[kind]
    head = loaded(write(tmp_path / "a.gguf", kind=kind)).lm_head.weight
    assert np.array_equal(head.unpack().numpy(), gguf.dequantize(gguf.quantize(weight, ggml), ggml))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_in_two_types_are_rounded_to_q8_0(family, tmp_path, caplog):
    name, kind = "blk.0.ffn_up_exps.weight", gguf.GGMLQuantizationType.Q5_1
    up = gguf.quantize(gguf_files.tensors_of(family)[name].contiguous().numpy(), kind)
    model = loaded(write(tmp_path / "a.gguf", family, tensors={name: (up, "Q5_1")}))
    rounded = gguf.quantize(gguf.dequantize(up, kind), gguf.GGMLQuantizationType.Q8_0)
    assert "held in Q8_0" in caplog.text
    expected = loaded(write(tmp_path / "b.gguf", family, tensors={name: (rounded, "Q8_0")}))
    assert torch.equal(*(x.model.layers[0].mlp.experts.gate_up_proj.stored for x in (model, expected)))


def test_a_file_needs_no_ending(tmp_path):
    assert_logits(unpacked(loaded(write(tmp_path / "sha256-0f3a"))), stock("qwen3"))


def test_a_split_file_loads_by_any_part_and_needs_them_all(tmp_path):
    write(tmp_path / "a.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.glob("a-0000?-of-00003.gguf"))
    assert_logits(unpacked(loaded(second)), stock("qwen3"))
    with pytest.raises(OSError, match="is one of 3 parts"):
        loaded(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(second, third)
    with pytest.raises(OSError, match="is damaged"):
        loaded(first)
    third.unlink()
    with pytest.raises(OSError, match=r"its part .*00003-of-00003\.gguf is missing"):
        loaded(first)


def test_fused_projections_a_draft_head_and_borrowed_keys_load(tmp_path):
    own, changes = gguf_files.tensors_of("llama"), {"blk.2.nextn.enorm.weight": torch.ones(64)}
    for name in ("blk.0.{}.weight", "blk.0.{}.bias", "blk.1.{}.bias"):
        changes |= gguf_files.fused(own, name, "attn_qkv", "attn_q", "attn_k", "attn_v")
    drafts = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    assert_logits(loaded(write(tmp_path / "a.gguf", "llama", "F32", drafts, changes)), stock("llama"))
    path = write(tmp_path / "b.gguf", "gemma4_text", "F32", tensors={"blk.3.attn_k.weight": torch.ones(128, 64)})
    assert_logits(loaded(path), stock("gemma4_text"))


def test_gemma_3_of_62_layers_scales_its_scores_by_its_width(tmp_path):
    path = write(tmp_path / "a.gguf", "gemma3_text", metadata={"gemma3.block_count": 62})
    assert read_config(path).query_pre_attn_scalar == 64 // 4


def changed(family="qwen3", **changes):
    return {"family": family, **changes}


REFUSALS = {
    "the architecture 'phi3'": changed(architecture="phi3"),
    "output.weight in the type I8": changed(tensors={"output.weight": (np.zeros((288, 64), np.int8), "I8")}),
    "it lacks blk.1.ffn_up.weight": changed(tensors={"blk.1.ffn_up.weight": None}),
    "'blk.0.attn_q.scale', which the model would ignore": changed(tensors={"blk.0.attn_q.scale": torch.ones(1)}),
    "'blk.1.attn_k.weight' and 10 more, which": changed(metadata={"qwen3.block_count": 1}),
    r"output_norm.weight as \[32\] in place of \[64\]": changed(tensors={"output_norm.weight": torch.ones(32)}),
    "not causal": changed(metadata={"qwen3.attention.causal": False}),
    "only a part of each head": changed(metadata={"qwen3.rope.dimension_count": 16}),
    "scaled by 'longrope'": changed(metadata={"qwen3.rope.scaling.type": "longrope"}),
    "Hadamard": changed(metadata={"prism.hadamard.version": 1}),
    "not Llama 3's": changed("llama", tensors={"rope_freqs.weight": torch.linspace(1, 8, 16)}),
    "not Gemma 4's": changed("gemma4_text", tensors={"rope_freqs.weight": torch.linspace(1, 8, 32)}),
    "without YaRN": changed("ministral3", metadata={"mistral3.rope.scaling.type": None}),
    "neither a rotary embedding": changed("granite", metadata={"granite.rope.scaling.finetuned": False}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_followed_is_refused_by_name(cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        loaded(write(tmp_path / "a.gguf", **REFUSALS[cause]))


def test_an_unknown_setting_gets_a_warning(tmp_path, caplog):
    read_config(write(tmp_path / "a.gguf", metadata={"qwen3.attention.clamp_kqv": 8.0}))
    assert "attention.clamp_kqv" in caplog.text


def test_options_that_need_other_weights_are_refused(tmp_path, monkeypatch):
    path = write(tmp_path / "a.gguf")
    with pytest.raises(ValueError, match="keeps its GGUF types"):
        load(path, quantize="int8", **EXACT)
    with pytest.raises(ValueError, match="tensor_parallel_size is 2"):
        loaded(path, ranks=2)
    monkeypatch.setattr("sparse_kv.models.loader.cpu.available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match="a file of a smaller type"):
        loaded(path)


def test_the_weights_outlive_their_file(tmp_path):
    model = loaded(path := write(tmp_path / "a.gguf", kind="BF16"))
    Path(path).write_bytes(b"")
    assert_logits(model, stock("qwen3"))


def test_a_files_identity_is_the_same_on_any_device_and_in_any_dtype(tmp_path, device):
    path, other = (write(tmp_path / f"{kind}.gguf", "gpt_oss", kind) for kind in ("Q8_0", "Q4_0"))
    own, same, differs = map(ModelIdentity, (loaded(path), loaded(path, device, torch.bfloat16), loaded(other)))
    assert own.weights["bfloat16"] == same.weights["bfloat16"] != differs.weights["bfloat16"]
    assert own.quantization is None and differs.quantization is None


def test_llm_chats_and_finds_its_prefixes_on_disk(tmp_path):
    path, messages = write(tmp_path / "a.gguf"), [{"role": "user", "content": "Why? " * 120}]
    how, answers = {"device": "cpu", "dtype": "bfloat16", "cache_dir": tmp_path / "cache"}, []
    for _ in range(2):
        with LLM(Path(path), **how) as llm:
            answers += llm.chat(messages, engines.greedy(2), use_tqdm=False)
    assert answers[0]["cached_tokens"] == 0 and answers[1]["cached_tokens"] > 500


def test_an_index_finds_its_file_from_another_folder_and_refuses_another_type(tmp_path, monkeypatch, capsys):
    command = functools.partial(run_command, monkeypatch, capsys)
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("The port is 8080. " * 8)
    write("a.gguf"), write("b.gguf", kind="Q4_0")
    assert command("index", "a.txt", "--model", "a.gguf", "--device", "cpu")[0] == 0
    ask = ["Why?", "--device", "cpu", "--max-new-tokens", 4, "--json"]
    direct = command("ask", "a.txt", *ask, "--model", "a.gguf")[1]
    monkeypatch.chdir("/")
    code, indexed, err = command("ask", tmp_path / "a.skv", *ask)
    assert code == 0, err
    assert json.loads(indexed)["answers"][0]["answer"] == json.loads(direct)["answers"][0]["answer"]
    assert "from another model" in command("ask", tmp_path / "a.skv", *ask, "--model", tmp_path / "b.gguf")[2]


def test_evals_reference_is_the_file_itself(tmp_path):
    reference = load_stock(DocumentModel(write(tmp_path / "a.gguf", kind="F16"), device="cpu"))
    assert reference.generation_config.eos_token_id == [259, 258]
    assert_logits(reference, stock("qwen3"))
