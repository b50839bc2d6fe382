"""Reads a document into a SparseCache once, saves it, and answers several questions from the loaded file."""

import argparse
import copy
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparse_kv import SparseCache

FILLER = "The tide came in, and the boats rocked at their moorings. " * 40
DOCUMENT = f"{FILLER}The code of the gate is 4817. {FILLER}The keeper's dog is called Biscuit. {FILLER.strip()}"
QUESTIONS = [" The code of the gate is", " The keeper's dog is called"]


def main(name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sparse_kv")
    document = tokenizer(DOCUMENT, return_tensors="pt").input_ids

    cache = SparseCache(model.config)
    with torch.no_grad():
        model(document, past_key_values=cache, logits_to_keep=1)  # newer transformers prefers cache=

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "document.skv"
        cache.save(path, model=model, token_ids=document)
        loaded = SparseCache.load(path, model)

    for question in QUESTIONS:
        ids = torch.cat([document, tokenizer(question, add_special_tokens=False, return_tensors="pt").input_ids], 1)
        # A copy shares the document's blocks, and only the question goes through the model.
        own = copy.deepcopy(loaded)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), past_key_values=own, max_new_tokens=6, do_sample=False
        )
        answer = tokenizer.decode(output[0, ids.shape[1] :])
        print(f"{question.strip()}{answer} ({own.stats()['attended_share']:.0%} of the tokens attended)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
