"""Two ways for a new engine to skip a document that has been read before: cache_dir, and load_prefix."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparse_kv import LLM, SamplingParams, SparseCache

FILLER = "The tide came in, and the boats rocked at their moorings. " * 15
DOCUMENT = f"{FILLER}The keeper's dog is called Biscuit. {FILLER.strip()}"
QUESTION = " The keeper's dog is called"


def ask(label: str, llm: LLM, document: list[int]) -> None:
    """Prints the answer, and how much of its prompt was cached."""
    prompt, outputs = document + llm.tokenizer.encode(QUESTION, add_special_tokens=False), list[Any]()
    llm.add_request(prompt, SamplingParams(temperature=0, max_tokens=4), on_output=outputs.append)
    while not llm.is_finished():
        llm.step()
    answer = "".join(output.text for output in outputs)
    print(f"{label}: {outputs[-1].cached_tokens} of {len(prompt)} tokens cached, answer {answer!r}")


def save_document(name: str, document: list[int], path: Path) -> None:
    """Writes a file with its token ids, as `sparse-kv index` does."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sparse_kv")
    cache, ids = SparseCache(model.config, kv_type="Q8_0"), torch.tensor([document])
    with torch.no_grad():
        model(ids, past_key_values=cache, logits_to_keep=1)
    cache.save(path, model=model, token_ids=ids)


def main(name: str) -> None:
    document = AutoTokenizer.from_pretrained(name).encode(DOCUMENT)
    with tempfile.TemporaryDirectory() as folder:
        # With cache_dir, the engine saves what it computes, and the next engine finds it.
        for label in ("first start", "restart"):
            with LLM(name, dtype="float32", kv_type="Q8_0", cache_dir=Path(folder) / "prefixes") as llm:
                ask(label, llm, document)

        path = Path(folder) / "document.skv"
        save_document(name, document, path)
        with LLM(name, dtype="float32", kv_type="Q8_0") as llm:
            ask("load_prefix", llm, llm.load_prefix(path))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
