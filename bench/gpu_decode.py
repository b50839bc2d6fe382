"""Time per whole token from host RAM, beside dense attention with the whole cache in GPU memory.

Random weights do not select as a real model does, so the queries are replaced by a random walk over random keys.
That scatters the chosen rows, and the walk's step sets how many of them are fetched from the host.

Graphs get slower from about a process's fourth, so each peer has its own process, and one graph serves all lengths.
"""

import argparse
import collections
import copy
import gc
import itertools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import harness
from harness import CORRELATION, LAYERS, K, on_card
from rig import Rig
from sparse_kv import DynamicScaledDotProductAttention, SparseCache, prepare
from sparse_kv.bench import plots
from sparse_kv.bench.workloads import KV_HEADS, Q_HEADS, median_seconds
from sparse_kv.core.native import cpu
from sparse_kv.core.options import BY_LENGTH
from sparse_kv.core.pool import new_pool
from sparse_kv.gpu import hot_budget
from sparse_kv.models import hook
from sparse_kv.models.forward import CHUNKS, cache_keyword, last_logits

PARTS = ["peer", "generate", "desktop", "hard", "walk", "int4", "budget", "operator", "profile"]
PEER, OURS, WORST = "dense, cache in GPU memory", "sparse_kv", "sparse_kv, if every chosen row changes"


class Walk(harness.WalkingQueries):
    """Decode steps whose queries have a set correlation with those of the step before."""

    def __init__(self, model: Any, cache: SparseCache) -> None:
        super().__init__(model)
        self._cache, self._step = cache, cache.capture(model)

    def __call__(self, token: torch.Tensor) -> torch.Tensor:
        logits = self._step(token)
        self.advance()
        return logits

    def fetched(self, steps: int = 20) -> float:
        """Measures the share of the last layer's candidates that are not hot."""
        backend = harness.rig_of(self._cache).backend
        return statistics.fmean((self(harness.random_ids(1)), harness.fetched(backend))[1] for _ in range(steps))


def configure(cache: SparseCache, budget: int = BY_LENGTH, spare: bool = True) -> None:
    """Changes the settings of a filled cache, which saves filling another. `spare` is gpu_cache_gb="auto"."""
    backend, sequence = harness.rig_of(cache)
    backend.synchronize()
    object.__setattr__(backend.options, "budget", budget)
    for where, kept in sequence.gpu.items():
        for layer in range(LAYERS):
            kept._drop_hot(layer)
        kept._provided.clear()
        kept._budget._limit = hot_budget._spare_bytes(where) + kept.bytes() if spare else 0
        kept._budget._sizes.clear()
    torch.cuda.empty_cache()


class Desktop:
    """Serves a cache from four threads and AVX2 inside a `with` block, which gives the decode step."""

    def __init__(self, model: Any, cache: SparseCache, walk: Walk) -> None:
        self._backend, self._isa = harness.rig_of(cache).backend, cpu.active_isa()
        self._others, self._walk = (new_pool("threads", 4), {}), copy.copy(walk)
        self._walk._step = cache.capture(model)

    def __enter__(self) -> Walk:
        self._swap("avx2")
        return self._walk

    def __exit__(self, *_: Any) -> None:
        self._swap(self._isa)

    def _swap(self, isa: str) -> None:
        backend = self._backend
        backend.synchronize()
        self._others, (backend.cache.workers, backend.devices) = (backend.cache.workers, backend.devices), self._others
        cpu.use_isa(isa)


def refill(cache: SparseCache, tokens: int) -> None:
    """Brings a cache to a length. A shorter one starts anew, since a sketch's memory never shrinks."""
    if cache.get_seq_length() > tokens:
        cache.truncate(0)
        harness.rig_of(cache).sequence.gpu.clear()
    harness.fill(cache, tokens)


def generate_seconds(model: Any, cache: SparseCache, walk: Walk, tokens: int = 40) -> float:
    """Measures the median time between the tokens of the prepared model's `generate`."""
    times, ids = [], harness.random_ids(cache.get_seq_length() + 1)
    streamer = SimpleNamespace(put=lambda _: (times.append(time.perf_counter()), walk.advance()), end=lambda: None)
    model.generate(ids, max_new_tokens=tokens, eos_token_id=None, streamer=streamer, **{cache_keyword(): cache})
    return statistics.median(b - a for a, b in itertools.pairwise(times))


def prefill_seconds(model: Any) -> float:
    """Times a prompt's first chunk, where the weights take the largest share."""
    harness.use_attention(model, hook.NAME)
    cache, ids = SparseCache(model.config), harness.random_ids(CHUNKS["cuda"])
    return median_seconds(lambda: (cache.truncate(0), last_logits(model, cache, ids).cpu()), 3)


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


def kernel_microseconds(step: Callable[[torch.Tensor], torch.Tensor], tokens: int = 5) -> dict[str, float]:
    """Returns what each kernel adds to a layer: a kernel starts early, so that is from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        harness.token_seconds(step, tokens - 1)
    totals: dict[str, float] = collections.defaultdict(float)
    events = sorted((x for x in profile.events() if x.device_type.name == "CUDA"), key=lambda x: x.time_range.end)
    for before, event in itertools.pairwise(events):
        ours, idle = (
            re.search(r"skv::.*::(\w+)_kernel", event.name),
            max(0, event.time_range.start - before.time_range.end),
        )
        totals[ours[1] if ours else "model"] += (event.time_range.end - before.time_range.end - idle) / tokens / LAYERS
        totals["idle"] += idle / tokens / LAYERS
    return totals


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
    parser.add_argument("--kv-type", default="Q8_0")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, lengths, peers = harness.Report(args.output, "gpu_decode"), sorted(K * n for n in args.lengths), {}
    if "peer" in args.parts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as apart:
            peers = dict(zip([0, *lengths], apart.map(peer, [0, *lengths]), strict=True))
        for tokens, row in peers.items():
            report.add(setting=PEER if tokens else "no attention", tokens=tokens, **row)

    on_card(24)
    model = prepare(harness.llama_8b())
    prefill = prefill_seconds(model) if "int4" in args.parts else 0
    cache = SparseCache(model.config, kv_type=args.kv_type, threads_num=args.threads, gpu_cache_gb="auto")

    def measure(name: str, walk: Walk, tokens: int, seconds: float) -> None:
        row = {"ms": 1e3 * seconds, "tokens_per_s": 1 / seconds, "fetched": walk.fetched()}
        row |= {"times_peer": peers[tokens]["ms"] / row["ms"]} if peers else {}
        row |= {"budget": round(cache.stats()["tokens_attended"]), "gpu_gb": torch.cuda.max_memory_allocated() / 1e9}
        report.add(setting=name, tokens=tokens, **row)
        cache.truncate(tokens)
        torch.cuda.reset_peak_memory_stats()

    walk = Walk(model, cache)
    desktop = Desktop(model, cache, walk)
    for tokens in lengths:
        harness.fill(cache, tokens)
        configure(cache)
        measure(OURS, walk, tokens, harness.token_seconds(walk, 60))
        if "generate" in args.parts:
            measure("generate", walk, tokens, generate_seconds(model, cache, walk))
        if "desktop" in args.parts:
            with desktop as slower:
                measure("four threads and AVX2", slower, tokens, harness.token_seconds(slower, 30))
        if "hard" in args.parts:
            walk.correlation = 0.0
            measure(WORST, walk, tokens, harness.token_seconds(walk, 15))
            walk.correlation = CORRELATION
            configure(cache, spare=False)
            measure("no spare memory", walk, tokens, harness.token_seconds(walk, 40))
        if "walk" in args.parts and tokens == 128 * K:
            configure(cache, spare=False)
            for walk.correlation in (0.96, 0.98, 0.99, 0.995, 0.998, CORRELATION):
                measure(
                    f"no spare memory, correlation {walk.correlation}", walk, tokens, harness.token_seconds(walk, 60)
                )
    if "int4" in args.parts:
        del model
        walk._step = desktop._walk._step = None  # transformers' registry keeps the walk
        gc.collect()
        torch.cuda.set_per_process_memory_fraction(1.0)  # random weights are made whole, and then packed
        model = prepare(harness.llama_8b("int4"))
        configure(cache, spare=False)
        report.add(setting="prefill", bfloat16_s=prefill, int4_over_that=prefill_seconds(model) / prefill)
        on_card(16)
        configure(cache)
        torch.cuda.reset_peak_memory_stats()
        walk = Walk(model, cache)
        measure("int4 weights, in 16 GB", walk, tokens, harness.token_seconds(walk, 60))
        del model
        walk._step = None
        gc.collect()
        configure(cache, spare=False)
        on_card(24)
        model = prepare(harness.llama_8b())
    for tokens in lengths if "budget" in args.parts else ():
        refill(cache, tokens)
        configure(cache, 4 * cpu.default_budget(1, tokens))
        walk = Walk(model, cache)
        measure("four times the budget", walk, tokens, harness.token_seconds(walk, 20))
    if peers:
        plot([row for row in report.rows if row["setting"] in (PEER, OURS, WORST)], args.output / "gpu_decode.png")
    if "operator" in args.parts:
        tokens = lengths[min(1, len(lengths) - 1)]
        torch.cuda.set_per_process_memory_fraction(1.0)
        for spare in (0.0, 6.9):
            each = operator_microseconds(tokens, spare, args.threads or 15)
            report.add(setting="operator", tokens=tokens, gpu_cache_gb=spare, microseconds_a_layer=each)
    for tokens in lengths[::-1] if "profile" in args.parts else ():  # last, since it slows every later graph
        refill(cache, tokens)
        configure(cache)
        walk = Walk(model, cache)
        harness.token_seconds(walk, 15)  # fills the hot rows
        report.add(setting="microseconds per layer", tokens=tokens, **kernel_microseconds(walk))


if __name__ == "__main__":
    main()
