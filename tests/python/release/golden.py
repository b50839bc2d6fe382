"""The files that release c55cefb saved in tests/data/release, the models that filled them, and the code that made them.

    python golden.py OUTPUT_FOLDER [NAME]...

The files are never made again: later code must read the bytes that the release wrote. A test that fails on one has
found a break in compatibility. For the same reason, the models, tokens and texts below never change.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import transformers

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from models import logits
from saved_files import byte_tokenizer, contents, pattern
from sparse_kv import SparseCache
from sparse_kv.cli.main import app

FOLDER = Path(__file__).resolve().parents[2] / "data/release"
SAVED_TOKENS = 300  # two full blocks, and part of a third
BUDGET = 64
NEW_TOKENS = 6
SIZES = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


class Case(NamedTuple):
    """A saved file's model and cache. The file's last `decoded` tokens were stored by decode steps."""

    family: str
    sizes: dict
    kv_type: str = "Q8_0"
    device: str = "cpu"
    decoded: int = 0


CASES = {
    "lfm2": Case("lfm2", {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}),
    "qwen3_5": Case(
        "qwen3_5_text",
        {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        },
    ),
    "gemma3": Case(
        "gemma3_text",
        {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 40},
    ),
    "q4_0": Case("llama", {}, kv_type="Q4_0"),
    "gpu": Case("llama", {}, device="cuda", decoded=4),
    "index": Case("llama", {}),
}


class Continuation(NamedTuple):
    """What follows a load: the `prompt` tokens in one call, then greedy decode steps under `budget`."""

    prompt: torch.Tensor
    budget: int | None


def _ids(count, seed):
    return (pattern(1, count, seed=seed) * 128 + 128).long()


# With these seeds, each greedy token after a file from the CPU leads the next best by at least 0.04.
CONTINUATIONS = {
    "dense": Continuation(_ids(5, seed=15), None),
    "sparse": Continuation(_ids(5, seed=15), BUDGET),
    "decode": Continuation(_ids(1, seed=6), BUDGET),
}

DOCUMENT = " ".join(f"Room {room} holds {room * 37 % 101} boxes." for room in range(1, 14))
QUESTIONS = ["Which room holds the most boxes?", "Why?", "Is any room empty?"]


def fill_weights(model, family):
    """Gives a model the same weights on every release of torch."""
    norms_add_one = family in ("gemma3_text", "qwen3_5_text")
    for seed, (key, weight) in enumerate(sorted(model.named_parameters())):
        values = pattern(*weight.shape, seed=seed)
        if key.endswith("A_log"):
            weight.data = values / 8 - 4  # a slow decay, so that the recurrent state holds many tokens
        elif weight.dim() == 1:
            weight.data = values / 8 + (not norms_add_one or "linear_attn" in key)
        else:
            weight.data = values if "embed_tokens" in key or "conv" in key.split(".")[-2] else values / 4


def build_model(name, attention="sparse_kv", device="cpu"):
    """The model that filled a file, in float32."""
    config = transformers.AutoConfig.for_model(CASES[name].family, **SIZES | CASES[name].sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    fill_weights(model, CASES[name].family)
    return model.eval().to(device)


def save_model(name, folder):
    """Writes a file's model and the byte tokenizer, for `LLM` or --model, and returns the folder."""
    build_model(name, "eager").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def cache_path(name, folder=FOLDER):
    """Where a saved file lies."""
    return folder / f"{name}.skv"


def saved_ids(name, folder=FOLDER):
    """The tokens in a file, [1, tokens], read without sparse_kv."""
    return contents(cache_path(name, folder))[1]["token_ids"]


def prompt_ids(continuation):
    """The tokens that follow the saved ones, [1, prompt]."""
    return CONTINUATIONS[continuation].prompt


def expected(name, continuation, device="cpu", folder=FOLDER):
    """The release's logits after each token that follows the saved ones, [1, prompt + NEW_TOKENS - 1, vocabulary].

    `device` is where the release ran. Only the GPU's file has logits from "cuda".
    """
    return safetensors.torch.load_file(folder / f"{name}.{device}.safetensors")[continuation]


def expected_ids(name, continuation, device="cpu", folder=FOLDER):
    """The tokens that the release chose greedily after `prompt_ids`, [1, NEW_TOKENS]."""
    return expected(name, continuation, device, folder)[:, -NEW_TOKENS:].argmax(-1)


def expected_answers():
    """What the release's `ask --json` said about index.skv: its "keys", "document_tokens" and "answers"."""
    return json.loads((FOLDER / "index.answers.json").read_text())


def ask_arguments(file, model_folder):
    """The command line that gave `expected_answers`."""
    options = ["--device", "cpu", "--max-new-tokens", "12", "--json"]
    return ["ask", str(file), *QUESTIONS, "--model", str(model_folder), *options]


def _save_cache(name, folder):
    case = CASES[name]
    model = build_model(name, device=case.device)
    cache, ids = SparseCache(model.config, BUDGET, case.kv_type), _ids(SAVED_TOKENS, seed=1)
    for part in ids.to(case.device).split([SAVED_TOKENS - case.decoded] + [1] * case.decoded, 1):
        logits(model, part, cache)
    cache.save(cache_path(name, folder), token_ids=ids)


def _save_index(folder):
    file = cache_path("index", folder)
    with tempfile.TemporaryDirectory() as place:
        model, text = save_model("index", Path(place, "model")), Path(place, "document.txt")
        text.write_text(DOCUMENT)
        app(["index", str(text), "-o", str(file), "--model", str(model), "--device", "cpu"], standalone_mode=False)
        with contextlib.redirect_stdout(io.StringIO()) as out:
            app(ask_arguments(file, model), standalone_mode=False)
    report = json.loads(out.getvalue())
    kept = {key: report[key] for key in ("document_tokens", "answers")}
    (folder / "index.answers.json").write_text(json.dumps({"keys": list(report), **kept}, indent=2) + "\n")


def _save_logits(name, model, folder):
    found = {}
    for continuation, (_, budget) in CONTINUATIONS.items():
        cache = SparseCache.load(cache_path(name, folder), model, budget=budget)
        steps = [logits(model, prompt_ids(continuation).to(model.device), cache)]
        for _ in range(NEW_TOKENS - 1):
            steps.append(logits(model, steps[-1][:, -1:].argmax(-1), cache))
        found[continuation] = torch.cat(steps, 1).cpu()
    safetensors.torch.save_file(found, folder / f"{name}.{model.device.type}.safetensors")


def main(folder, *names):
    """Makes the named files, or all that need no GPU."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or [name for name, case in CASES.items() if case.device == "cpu"]:
        if cache_path(name, folder).exists():
            raise FileExistsError(f"{cache_path(name, folder)} exists, and a release's file is never made again")
        if name == "index":
            _save_index(folder)
        else:
            _save_cache(name, folder)
        for device in sorted({"cpu", CASES[name].device}):
            _save_logits(name, build_model(name, device=device), folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
