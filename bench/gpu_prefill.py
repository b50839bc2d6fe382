"""Reading a prompt into host RAM, beside the same model with its cache in GPU memory, and a follow-up question."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache

import harness
from harness import K
from sparse_kv import SparseCache
from sparse_kv.documents.model import CHUNKS
from sparse_kv.models.forward import last_logits


def seconds(work: Callable[[], torch.Tensor]) -> float:
    """Times some work until its next token is on the host."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    int(work().argmax())
    return time.perf_counter() - start


def read(model: Any, cache: SparseCache, tokens: int) -> torch.Tensor:
    return [last_logits(model, cache, chunk) for chunk in harness.random_ids(tokens).split(CHUNKS["cuda"], 1)][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=128, help="in units of 1,024")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    model, report, tokens = harness.llama_8b(), harness.Report(args.output, "gpu_prefill"), args.length * K
    weights = torch.cuda.memory_allocated()

    read(model, SparseCache(model.config), 40 * K)  # cuDNN compiles its plans
    cache, ours = SparseCache(model.config), 0.0
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        ours += seconds(lambda: read(model, cache, tokens // 2))
        held = cache.stats()["gpu_bytes"]
        working = torch.cuda.max_memory_allocated() - weights - held
        report.add(
            setting="sparse_kv", tokens=cache.get_seq_length(), s=ours, held_gb=held / 1e9, working_gb=working / 1e9
        )
    for count in (29, 30, 31):  # a new shape each time, as questions are
        report.add(setting="follow-up question", tokens=count, s=seconds(lambda n=count: read(model, cache, n)))
        cache.truncate(tokens)
    for count in (3072, 5000, 7168):
        times = {}
        for name in ("first_s", "again_s"):
            times[name] = seconds(lambda n=count: read(model, cache, n))
            cache.truncate(tokens)
        report.add(setting="a chunk of an odd length", tokens=count, **times)

    harness.use_attention(model, "sdpa")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        q, k = (harness.random_rows(1, tokens, heads).transpose(1, 2) for heads in (32, 8))
        torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        peer = seconds(lambda: last_logits(model, DynamicCache(config=model.config), harness.random_ids(tokens)))
    report.add(setting="one pass, cache in GPU memory", tokens=tokens, s=peer, ours_over_peer=ours / peer)


if __name__ == "__main__":
    main()
