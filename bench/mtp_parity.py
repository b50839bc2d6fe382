"""The logits that the engine drafts with, beside llama.cpp's, from the MTP heads of tiny models.

python bench/mtp_parity.py LLAMA_CPP

LLAMA_CPP is a checkout, built with shared libraries. Its converter writes each head twice: within the model's file, and
in a file of its own. Differences are the largest ones, as shares of the logits' standard deviation.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import harness
from gguf_parity import CONVERTER, add_checkout, build_peer, run
from sparse_kv import SamplingParams, load
from sparse_kv.cli.output import quiet_libraries
from sparse_kv.engine.drafter import HEAD_DRAFT
from sparse_kv.models.mtp import FAMILIES

sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
import engines
import gguf_files
import mtp_heads

# Arguments: the model's file, the head's, the length of the draft, and the tokens. It writes each drafted one's logits.
PEER = """
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>
#include "llama.h"
using State = std::vector<float>;
struct Stage {
  llama_model* model;
  llama_context* context;
  int length = 0;
  Stage(const char* file, llama_context_type type) {
    llama_model_params loading = llama_model_default_params();
    loading.load_mtp = type == LLAMA_CONTEXT_TYPE_MTP;
    if (!(model = llama_model_load_from_file(file, loading))) exit(1);
    llama_context_params how = llama_context_default_params();
    how.ctx_type = type, how.n_ctx = 512, how.n_threads = how.n_threads_batch = 1;
    how.type_k = how.type_v = GGML_TYPE_F32, how.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (!(context = llama_init_from_model(model, how))) exit(1);
    llama_set_embeddings_nextn(context, true, true);
  }
  State step(llama_token token, const State* before = nullptr) {
    llama_batch_ext* batch = llama_batch_ext_init(context);
    llama_batch_ext_add_token(batch, 0, token);
    llama_batch_ext_set_pos(batch, 0, &length);
    llama_batch_ext_set_output_logits(batch, 0, true);
    if (before) llama_batch_ext_set_embd_state(batch, 0, {before->data(), 1, before->size()});
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) exit(1);
    llama_batch_ext_free(batch);
    ++length;
    const float* state = llama_get_embeddings_nextn_ith(context, 0);
    return State(state, state + llama_model_n_embd(model));
  }
};
int main(int argc, char** argv) {
  llama_backend_init();
  Stage trunk(argv[1], LLAMA_CONTEXT_TYPE_DEFAULT), head(argv[2], LLAMA_CONTEXT_TYPE_MTP);
  const int width = llama_vocab_n_tokens(llama_model_get_vocab(trunk.model));
  State before(llama_model_n_embd(trunk.model)), own;
  for (int i = 4; i < argc; ++i) own = head.step(atoi(argv[i]), &before), before = trunk.step(atoi(argv[i]));
  for (int i = 0; i < atoi(argv[3]); ++i) {
    const float* logits = llama_get_logits_ith(head.context, 0);
    fwrite(logits, sizeof(float), width, stdout);
    own = head.step(std::max_element(logits, logits + width) - logits, &own);
  }
}
"""
# By where the head is: the model's file, and the head's.
FILES = {"within": ("b-mtp.gguf", "b-mtp.gguf"), "apart": ("a.gguf", "mtp-a.gguf")}


def first_draft(file: Path, prompt: list[int]) -> tuple[list[int], torch.Tensor]:
    """Returns the tokens that the engine's first draft follows, and the logits of each drafted one."""
    llm, seen = load(file, device="cpu", context=512, draft="mtp", kv_type=None, budget="dense"), []
    speculator = engines.worker(llm).speculator
    forward = speculator._run
    speculator._run = lambda *args: seen.append(logits := forward(*args)) or logits
    (answer,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), use_tqdm=False)
    llm.exit()
    return prompt + answer["token_ids"][:1], torch.cat([x[-1:] for x in seen])[:HEAD_DRAFT]


def compare(report: harness.Report, family: str, checkout: Path, peer: Path) -> None:
    head, folder = mtp_heads.new_head(model := gguf_files.stock(family)), peer.with_name(family)
    model.save_pretrained(folder)
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | mtp_heads.stored_weights(head), weights, {"format": "pt"})
    run(sys.executable, "-c", CONVERTER, *{folder / name for pair in FILES.values() for name in pair}, cwd=checkout)
    for place, names in FILES.items():
        ids, ours = first_draft(folder / names[0], random.Random(0).choices(range(256), k=200))
        theirs = np.frombuffer(run(peer, *(folder / name for name in names), HEAD_DRAFT, *ids), np.float32)
        others = {"from_peer": torch.tensor(theirs).view(HEAD_DRAFT, -1)}
        others["from_source"] = mtp_heads.oracle_logits(model, head, ids, HEAD_DRAFT)
        differences = {name: float((ours - x).abs().max() / x.std()) for name, x in others.items()}
        report.add(family=family, head=place, **differences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_checkout(parser)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    quiet_libraries()
    report = harness.Report(args.output, "mtp_parity")
    with tempfile.TemporaryDirectory() as folder:
        peer = build_peer(PEER, folder, args)
        for family in FAMILIES:
            compare(report, family, args.checkout, peer)


if __name__ == "__main__":
    main()
