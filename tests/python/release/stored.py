"""The indexes and disk tiers that release f49ab00 stored in tests/data/release/f49ab00, and the code that made them.

    python stored.py OUTPUT_FOLDER

As with golden.py, the files are never made again, and the checkpoints, flags and texts below never change.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import transformers

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from release import golden
from saved_files import byte_tokenizer
from server.rig import PATIENCE, command

FOLDER = golden.FOLDER / "f49ab00"
SIZES = golden.SIZES | {"dtype": "bfloat16"}
HYBRID = SIZES | golden.CASES["qwen3_5"].sizes | {"model_type": "qwen3_5_text"}
# As Qwen3.5 is published: its text model inside a multimodal one, which names no dtype itself.
MULTIMODAL = {"model_type": "qwen3_5", "text_config": HYBRID, "tie_word_embeddings": False}


class Case(NamedTuple):
    """A checkpoint's config, and the flags that `index` and `serve` were given."""

    config: dict
    flags: tuple = ()


CASES = {
    "plain": Case(SIZES | {"model_type": "llama"}),
    "hybrid": Case(MULTIMODAL),
    "hybrid_int8": Case(MULTIMODAL, ("--quantize", "int8")),
    "yarn_sketch": Case(
        SIZES | {"model_type": "qwen3", "max_position_embeddings": 40960},
        ("--context", "131072", "--prefill", "sketch"),
    ),
}
DOCUMENT = golden.DOCUMENT
PROMPT = " ".join(f"Shelf {shelf} has {shelf * 29 % 97} books." for shelf in range(1, 13))
QUESTION = "Is any room empty?"


def save_checkpoint(name, folder):
    """Writes a case's model with the byte tokenizer. It is in bfloat16, but for the decay rates, as Qwen3.5 is."""
    config = CASES[name].config
    text = config.get("text_config", config)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text))
    golden.fill_weights(model, text["model_type"])
    inner = "model.language_model." if "text_config" in config else "model."
    weights = {
        key.replace("model.", inner, 1): x if key.endswith("A_log") else x.bfloat16()
        for key, x in model.state_dict().items()
    }
    byte_tokenizer().save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def index_arguments(name):
    """The command line that made a case's index, in a folder with `model` and `document.txt`."""
    return ["index", "document.txt", "--model", "model", "--device", "cpu", *CASES[name].flags]


def serve(name, folder, *more):
    """Serves a case from a folder that has its `model`, its `document.skv` and its `cache`."""
    places = ["--model", folder / "model", "--load", folder / "document.skv", "--cache-dir", folder / "cache"]
    return command(*places, *CASES[name].flags, *more)


def replies(server):
    """Asks the index a question, and continues PROMPT. Returns each reply's text, prompt tokens and cached tokens."""
    limits = {"max_tokens": 6, "temperature": 0}
    messages = [{"role": "user", "content": QUESTION}]
    chat = server.json("/v1/chat/completions", {"model": "document", "messages": messages, **limits})
    plain = server.json("/v1/completions", {"model": "any", "prompt": PROMPT, **limits})
    texts = chat["choices"][0]["message"]["reasoning_content"], plain["choices"][0]["text"]
    return {
        kind: {
            "text": text,
            "tokens": usage["prompt_tokens"],
            "cached": usage["prompt_tokens_details"]["cached_tokens"],
        }
        for kind, text, usage in zip(("index", "disk tier"), texts, (chat["usage"], plain["usage"]), strict=True)
    }


def main(output):
    """Makes each case's index and disk tier, and records what a restarted server replies from them."""
    for name in CASES:
        with tempfile.TemporaryDirectory(prefix="stored") as place:
            folder, kept = Path(place), Path(output, name)
            kept.mkdir(parents=True)
            save_checkpoint(name, folder / "model")
            (folder / "document.txt").write_text(DOCUMENT)
            subprocess.run([sys.executable, "-m", "sparse_kv", *index_arguments(name)], cwd=folder, check=True)
            for _ in range(2):
                with serve(name, folder) as server:
                    (kept / "replies.json").write_text(json.dumps(replies(server), indent=2) + "\n")
                    server.process.terminate()
                    server.process.wait(PATIENCE)
            for path in [folder / "document.skv", *(folder / "cache").iterdir()]:
                (kept / path.relative_to(folder)).parent.mkdir(exist_ok=True)
                (kept / path.relative_to(folder)).write_bytes(path.read_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
