"""Longer contexts, multimodal checkpoints, and the dtype that a checkpoint is taken for."""

import functools
import json
from pathlib import Path

import pytest
import torch
import transformers

from commands import run_command
from models import SIZES, generate, tokens, twins
from quantized import change_config, loaded
from release import stored
from saved_files import byte_tokenizer
from sparse_kv import LLM, Config, SamplingParams
from sparse_kv.documents.prompt import DocumentPrompt

TEXT = "The port is 8080, and the host is local. " * 8
EXACT = ["--device", "cpu", "--kv-type", "FP32"]
SHORT = ["--device", "cpu", "--budget", "dense", "--max-new-tokens", 8, "--json"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT)
    byte_tokenizer().save_pretrained("model")
    return functools.partial(run_command, monkeypatch, capsys)


def stock_answer(model):
    chat = DocumentPrompt(byte_tokenizer())
    ids = torch.tensor([chat.document(TEXT) + chat.question("Why?")])
    return chat.tokenizer.decode(generate(model, ids, count=8)[0, ids.shape[1] :], skip_special_tokens=True).strip()


def answer(result):
    assert result[0] == 0, result[2]
    return json.loads(result[1])["answers"][0]["answer"]


def test_context_extends_a_model_by_yarn_and_an_index_remembers_it(command, caplog):
    twins(vocab_size=259, max_position_embeddings=128)[1].save_pretrained("model")
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        "model", rope_parameters=YARN, max_position_embeddings=512
    )
    expected, options = stock_answer(stock), ["--model", "model", *EXACT, "--context", 512]
    assert expected != stock_answer(transformers.AutoModelForCausalLM.from_pretrained("model"))
    assert "raise --context" in command("ask", "a.txt", "Why?", "--model", "model")[2]
    assert answer(command("ask", "a.txt", "Why?", *options, *SHORT)) == expected
    assert "from 128 to 512 tokens by YaRN" in caplog.text
    assert command("index", "a.txt", *options)[0] == 0 and answer(command("ask", "a.skv", "Why?", *SHORT)) == expected
    assert "is from another model" in command("ask", "a.skv", "Why?", *SHORT, "--context", 1024)[2]


def test_yarn_can_stretch_from_a_shorter_length_than_the_models_and_an_index_remembers_it(command):
    twins(vocab_size=259, max_position_embeddings=160)[1].save_pretrained("model")
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        "model", rope_parameters=YARN, max_position_embeddings=512
    )
    expected, options = stock_answer(stock), ["--model", "model", *EXACT, "--context", 512]
    assert answer(command("ask", "a.txt", "Why?", *options, *SHORT)) != expected
    assert command("index", "a.txt", *options, "--yarn-orig-ctx", 128)[0] == 0
    assert answer(command("ask", "a.skv", "Why?", *SHORT)) == expected
    assert "is from another model" in command("ask", "a.skv", "Why?", *SHORT, "--yarn-orig-ctx", 160)[2]
    assert "needs a longer --context" in command("info", "--model", "model", "--yarn-orig-ctx", 128)[2]
    assert "is 200" in command("index", "a.txt", *options, "--yarn-orig-ctx", 200)[2]


def test_context_can_be_lowered_and_is_not_stretched_twice(command):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
    twins(vocab_size=259, rope_parameters=rope)[1].save_pretrained("model")
    ask = functools.partial(command, "ask", "a.txt", "Why?", "--model", "model", *SHORT, "--context")
    assert "which is 100;" in ask(100)[2] and "scaled by linear already, so --context can be at most" in ask(9000)[2]


def test_yarn_in_a_config_counts_though_its_length_was_left(tmp_path, caplog):
    stock, ids = twins(max_position_embeddings=128, rope_parameters=YARN)[1], tokens(300)
    stock.save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu") as llm:
        (output,) = llm.generate(ids.tolist(), SamplingParams(temperature=0, max_tokens=12))
    assert output["token_ids"] == generate(stock, ids)[0, 300:].tolist() and "lowered" not in caplog.text
    assert Config(tmp_path, max_model_len=600).max_model_len == 512 and "lowered from 600" in caplog.text


QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
VISION = {"hidden_size": 32, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("mistral3", {"model_type": "mistral"}, {"num_hidden_layers": 1, "num_attention_heads": 2}),
        ("qwen2_5_vl", QWEN_ROPE, {"depth": 1, "num_heads": 2}),
        ("qwen3_vl", QWEN_ROPE, {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []}),
    ],
)
def test_the_text_side_of_a_multimodal_checkpoint_answers(family, text, vision, command):
    parts = {"text_config": SIZES | {"vocab_size": 259} | text, "vision_config": VISION | vision}
    stock = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **parts))
    stock.eval().save_pretrained("model")
    assert command("index", "a.txt", "--model", "model", *EXACT)[0] == 0
    assert answer(command("ask", "a.skv", "Why?", *SHORT)) == stock_answer(stock)


@pytest.mark.parametrize("named", [True, False])
def test_a_checkpoint_has_the_dtype_of_its_text_config_or_else_of_its_matrices(named, tmp_path, device):
    stored.save_checkpoint("hybrid", tmp_path)
    change_config(tmp_path, text_config=stored.HYBRID | ({} if named else {"dtype": None}))
    assert loaded(tmp_path, device, "auto", quantization="int8").dtype == (
        torch.bfloat16 if device.type == "cuda" else torch.float32
    )
    assert loaded(tmp_path, "cpu", "auto").lm_head.weight.format == "BF16"
    if named:
        assert loaded(tmp_path, device).dtype == loaded(tmp_path, device, dummy=True).dtype == torch.bfloat16


def test_a_model_that_cannot_generate_and_a_missing_gguf_file_get_one_line(command):
    transformers.SqueezeBertConfig().save_pretrained("model")
    for model, message in [("model", "model type 'squeezebert'"), ("a.gguf", "there is no such file")]:
        code, _, err = command("ask", "a.txt", "Why?", "--model", model, *SHORT)
        assert (code, err.count("\n")) == (1, 1) and message in err
