"""Time per token through the engine at the commands' settings, beside dense attention with its cache in GPU memory.

Random weights do not select as a real model does, so the queries are replaced by a random walk over random keys.
That scatters the chosen rows, and the walk's step sets how many of them are fetched from the host.

Graphs get slower from about a process's fourth, so each peer has its own process.
"""

import argparse
import contextlib
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import harness
from asking import Asker
from harness import CORRELATION, LAYERS, K
from rig import Rig
from sparse_kv import DynamicScaledDotProductAttention, prepare
from sparse_kv.bench import plots
from sparse_kv.bench.workloads import KV_HEADS, Q_HEADS, median_seconds
from sparse_kv.core.native import cpu

PARTS = ["peer", "hard", "reading", "operator", "profile"]
PEER, OURS, WORST = "dense, cache in GPU memory", "sparse_kv", "sparse_kv, if every chosen row changes"


def fetched_share(asker: Asker, steps: int = 30) -> float:
    """Measures the share of the last layer's candidates that are not hot."""
    backend, before_step, shares = asker.engine.executor.worker.backend, asker.before_step, []

    def count(request: Any) -> None:
        shares.extend([harness.fetched(backend)] if len(request.output) > steps else [])
        before_step(request)

    with mock.patch.object(asker, "before_step", count):
        asker.token_seconds(2 * steps)
    return statistics.fmean(shares)


@torch.inference_mode()
def operator_microseconds(length: int, gpu_cache_gb: float, threads: int) -> float:
    """Times a layer of DynamicScaledDotProductAttention, in a graph of all 32, at the default's number of rows."""
    sketch = {"anchor_type": "SKETCH", "kv_type": "Q8_0", "block_selection_mode": "SEPARATE", "max_batch_size": 1}
    sizes = (length + K, 128, harness.llama_8b_config(), "cuda", 0, cpu.default_budget(1, length) // 128 - 1, threads)
    attention = DynamicScaledDotProductAttention(*sizes, **sketch, gpu_cache_gb=gpu_cache_gb)
    q, (k, v), past = (
        harness.random_rows(LAYERS, 1, 1, Q_HEADS),
        harness.random_rows(2, 1, 1, KV_HEADS),
        torch.tensor([length], dtype=torch.int32).cuda(),
    )
    for layer in range(LAYERS):
        attention.apply(layer, 1, 0, q[layer], k, v)
    harness.write_random(Rig(attention._backend, attention._sequences[0]), length)
    for layer in range(LAYERS):
        attention.apply(layer, 1, length, q[layer], k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for layer in range(LAYERS):
            attention.apply(layer, 1, past, q[layer], k, v, "generate")

    def step() -> None:
        q.mul_(CORRELATION).add_(torch.randn_like(q), alpha=(1 - CORRELATION**2) ** 0.5)
        past.add_(1), graph.replay(), torch.cuda.synchronize()

    return 1e6 * median_seconds(step, 60) / LAYERS


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    with plots.figure(path, width=7) as (axes,):
        for name in dict.fromkeys(row["setting"] for row in rows):
            line = [row for row in rows if row["setting"] == name]
            style = {"color": "black", "linestyle": "--"} if name.startswith("dense") else {}
            axes.plot(
                [row["tokens"] // K for row in line], [row["ms"] for row in line], marker="o", label=name, **style
            )
        axes.set(xscale="log", xlabel="context", ylabel="ms per token", ylim=0, title="Llama-8B shape, bfloat16")
        lengths = sorted({row["tokens"] // K for row in rows})
        axes.set_xticks(lengths, [f"{n // K}M" if n >= K else f"{n}K" for n in lengths])
        axes.minorticks_off()
        axes.legend()


def peer(tokens: int) -> dict[str, Any]:
    """With no tokens, it times the model without attention."""
    model = prepare(harness.llama_8b())
    if tokens:
        return harness.dense_token_seconds(model, tokens)
    return {
        "ms": 1e3 * harness.token_seconds(harness.graphed(model, lambda _, q, *a, **k: (q.transpose(1, 2), None), 0))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 128, 512, 1024], help="in units of 1,024")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="beside the default's own time")
    parser.add_argument("--correlations", type=float, nargs="*", default=[], help="more walks, at the first length")
    parser.add_argument("--gib", type=int, default=24, help="the card's memory")
    parser.add_argument("--no-spare-memory", action="store_true", help="keep only the usual number of hot rows")
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--quantize")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, lengths, peers = harness.Report(args.output, "gpu_decode"), sorted(K * n for n in args.lengths), {}
    if "peer" in args.parts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as apart:
            peers = dict(zip([0, *lengths], apart.map(peer, [0, *lengths]), strict=True))
        for tokens, row in peers.items():
            report.add(setting=PEER if tokens else "no attention", tokens=tokens, **row)
    if "operator" in args.parts:
        for spare in (0.0, 6.9):
            each = operator_microseconds(128 * K, spare, args.threads or 15)
            report.add(setting="operator", tokens=128 * K, gpu_cache_gb=spare, microseconds_a_layer=each)

    walk, flags = harness.WalkingQueries(), {name: getattr(args, name) for name in ("budget", "quantize", "threads")}
    with harness.no_spare_memory() if args.no_spare_memory else contextlib.nullcontext():
        engine = harness.random_engine(harness.llama_8b_config(), args.gib, max_model_len=lengths[-1] + K, **flags)
    asker, plan = Asker(engine, walk.advance), engine.plan
    torch.cuda.reset_peak_memory_stats()
    report.add(setting="plan", **vars(plan))

    def measure(name: str, tokens: int, correlation: float) -> None:
        walk.correlation = correlation
        row = {"ms": 1e3 * asker.token_seconds(60), "fetched": fetched_share(asker), "gib": harness.used_gib()}
        row |= {"times_peer": peers[tokens]["ms"] / row["ms"]} if peers else {}
        report.add(setting=name, tokens=tokens, correlation=correlation, tokens_per_s=1e3 / row["ms"], **row)

    for tokens in lengths:
        asker.lengthen(tokens - plan.step_tokens * ("reading" in args.parts))
        if "reading" in args.parts:
            report.add(setting="reading", tokens=tokens, tokens_per_s=asker.reading_rate(plan.step_tokens))
            asker.lengthen(tokens)
        measure(OURS, tokens, CORRELATION)
        for correlation in args.correlations if tokens == lengths[0] else ():
            measure("another walk", tokens, correlation)
        if "hard" in args.parts:
            measure(WORST, tokens, 0.0)
    if peers:
        plot([row for row in report.rows if row["setting"] in (PEER, OURS, WORST)], args.output / "gpu_decode.png")
    if "profile" in args.parts:  # last, since it slows every later graph
        walk.correlation = CORRELATION
        report.add(setting="ms a token", tokens=lengths[-1], **asker.kernel_milliseconds())


if __name__ == "__main__":
    main()
