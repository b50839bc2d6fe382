"""A whole reading with SKETCH_PREFILL beside the dense one.

python bench/sketch_prefill.py --text book.txt      # on a CPU: granite, through the engine as `sparse-kv index` runs it
python bench/sketch_prefill.py --density 0.25       # on a GPU: a prepared Llama-8B with random weights, within 24 GB

Random weights have nothing to find. So on a GPU the estimate runs, and its chances are then replaced by random ones
that give the whole reading about that density. They scatter each tile's keys widely.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import harness
from harness import K
from server_rig import GRANITE
from sparse_kv import HybridPolicy, SparseCache, create_sparse_policy, prepare
from sparse_kv.core.native import cpu
from sparse_kv.documents.answering import Document
from sparse_kv.documents.model import DocumentModel
from sparse_kv.models.forward import last_logits
from sparse_kv.policies.sketch_prefill import SPANS, SketchPrefillPolicy


def on_cpu(report: harness.Report, args: argparse.Namespace) -> None:
    for length in args.lengths or [31]:
        seconds = {}
        for name in args.prefills:
            model = DocumentModel(args.model, device="cpu", prefill=name)
            ids = model.chat.document(args.text.read_text(encoding="utf-8")[: 8 * length * K])[: length * K]
            document = Document(model, model.engine(len(ids) + K))
            document.read(ids, lambda _: None)
            seconds[name] = document.seconds
            row = {"s": document.seconds, "density": document.usage.prefill_density}
            report.add(prefill=name, tokens=len(ids), **row, times_first=seconds[args.prefills[0]] / seconds[name])
            document.engine.close()


def with_density(density: float, tokens: int) -> Any:
    """Replaces the GPU's chances, allowing for what is always dense: the first tokens, and each span's own."""
    from sparse_kv.ops import triton_sampled

    span, estimate = SPANS["cuda"], triton_sampled.estimate
    first = SketchPrefillPolicy._min_lengths["cuda"] - span
    dense = (first**2 + (tokens - first) * span) / tokens**2
    most = round(2 * max(0, density - dense) / (1 - dense) * cpu.CERTAIN)
    noise = functools.cache(lambda size: torch.randint(most + 1, size, dtype=torch.int16, device="cuda"))

    def replaced(queries: torch.Tensor, offsets: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return noise(estimate(queries, offsets, k).shape)

    return mock.patch.object(triton_sampled, "estimate", replaced)


def read(model: Any, name: str, tokens: int) -> dict[str, float]:
    policy = HybridPolicy(create_sparse_policy("SKETCH_PREFILL"), None) if name == "sketch" else None
    cache = SparseCache(model.config, policy=policy)
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    int(last_logits(model, cache, harness.random_ids(tokens)).argmax())
    row = {"s": time.perf_counter() - start, "density": cache.stats()["prefill_density"]}
    return row | {"gpu_gb": torch.cuda.max_memory_allocated() / 1e9}


def kernel_seconds(model: Any, tokens: int) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        whole = read(model, "sketch", tokens)["s"]
    return {"whole": whole, **harness.kernel_seconds(profile)}


def on_gpu(report: harness.Report, args: argparse.Namespace) -> None:
    harness.on_card(24)
    model, lengths = prepare(harness.llama_8b()), [K * n for n in args.lengths or [128, 512]]
    for name in args.prefills:
        read(model, name, 40 * K)  # cuDNN and Triton compile
    for tokens in lengths:
        with with_density(args.density, tokens):
            rows = {name: read(model, name, tokens) for name in args.prefills}
        for name, row in rows.items():
            report.add(prefill=name, tokens=tokens, **row, times_first=rows[args.prefills[0]]["s"] / row["s"])
    if args.profile:
        with with_density(args.density, lengths[0]):
            report.add(what="seconds by kernel", **kernel_seconds(model, lengths[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="real text, for the CPU")
    parser.add_argument("--model", default=GRANITE, help="on a CPU")
    parser.add_argument("--lengths", type=int, nargs="+", help="in units of 1,024")
    parser.add_argument("--prefills", nargs="+", choices=["dense", "sketch"], default=["dense", "sketch"])
    parser.add_argument("--density", type=float, default=0.25, help="on a GPU")
    parser.add_argument("--profile", action="store_true", help="on a GPU")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    (on_cpu if args.text else on_gpu)(harness.Report(args.output, "sketch_prefill"), args)


if __name__ == "__main__":
    main()
