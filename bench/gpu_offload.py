"""Decoding from host RAM at 32K, beside transformers' offloaded cache, and ktransformers' recipe."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

import harness
from harness import LAYERS, K
from sparse_kv import CPUInfer, SparseCache
from sparse_kv.bench.workloads import BLOCK, HEAD_DIM, KV_HEADS, Q_HEADS, Workload
from sparse_kv.models.forward import last_logits

TOKENS = 32 * K


def offloaded(model: Any) -> float:
    harness.use_attention(model, "sdpa")
    cache = DynamicCache(config=model.config, offloading=True)
    for layer in range(LAYERS):
        cache.update(*harness.random_rows(2, 1, KV_HEADS, TOKENS), layer)
    return harness.token_seconds(lambda token: last_logits(model, cache, token.cuda()), 5)


def recipe(model: Any) -> float:
    """Times ktransformers' recipe in a graph: blocks of 128, the top 96, a window of 4,096, FP16, host callbacks."""
    pool = CPUInfer(CPUInfer().thread_num - 1)
    rows = Workload(pool, TOKENS, LAYERS, kv_type="FP16", anchor_type="FIXED", anchor_num=1)
    heads = (Q_HEADS, KV_HEADS, KV_HEADS, Q_HEADS)
    *token, out = (torch.empty(1, 1, count, HEAD_DIM, dtype=torch.bfloat16, pin_memory=True) for count in heads)
    length, past = torch.zeros(1, dtype=torch.int32, pin_memory=True), torch.tensor([TOKENS - 1]).int().cuda()

    def attention(module: Any, *states: torch.Tensor, **_: Any) -> Any:
        stream = torch.cuda.current_stream().cuda_stream
        for buffer, state in zip([*token, length], [*(x.transpose(1, 2) for x in states[:3]), past], strict=True):
            buffer.copy_(state, non_blocking=True)
        rest = (torch.empty(1, 1, Q_HEADS), module.layer_idx, rows.table, length, 0, 96, 4096 // BLOCK)
        pool.submit_with_cuda_stream(stream, rows.cache.attn_with_kvcache(*token, out, *rest))
        pool.sync_with_cuda_stream(stream)
        return out.to("cuda", non_blocking=True), None

    seconds = harness.token_seconds(harness.graphed(model, attention, TOKENS), 10)
    pool.sync()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    model, report = harness.llama_8b(), harness.Report(parser.parse_args().output, "gpu_offload")
    cache = SparseCache(model.config)
    harness.fill(cache, TOKENS)
    times = {
        "sparse_kv, eager": harness.token_seconds(lambda token: last_logits(model, cache, token.cuda()), 10),
        "sparse_kv, graph": harness.token_seconds(cache.capture(model)),
        "ktransformers' recipe in sparse_kv, graph": recipe(model),
        "transformers' offloaded cache": (peer := offloaded(model)),
    }
    for name, seconds in times.items():
        report.add(setting=name, tokens=TOKENS, ms=1e3 * seconds, times_offloaded=peer / seconds)


if __name__ == "__main__":
    main()
