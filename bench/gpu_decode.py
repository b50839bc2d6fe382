"""Time per whole token from host RAM, beside dense attention with the whole cache in GPU memory.

Random weights do not select as a real model does, so the queries are replaced by a random walk over random keys.
That scatters the chosen rows, and the walk's step sets how many of them change from token to token.
"""

import argparse
import collections
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import harness
from harness import LAYERS, K
from sparse_kv import SparseCache
from sparse_kv.core.native import cpu
from sparse_kv.core.options import BY_LENGTH
from sparse_kv.gpu import resident
from sparse_kv.hf.attention import attention
from sparse_kv.tools import plots
from sparse_kv.tools.bench.workloads import KV_HEADS, Q_HEADS

SMALL_CARD = 23.5 * 2**30  # what a 24 GB card leaves beside the CUDA context
HOT = resident.HOT_PER_CANDIDATE


class Walk:
    """Decode steps whose queries have a set correlation with those of the step before."""

    def __init__(self, model: Any, cache: SparseCache) -> None:
        self.queries, self.correlation, self._cache = harness.random_rows(LAYERS, 1, Q_HEADS, 1), 0.0, cache
        harness.use_attention(
            model, lambda module, _, *rest, **more: attention(module, self.queries[module.layer_idx], *rest, **more)
        )
        self._step = cache.capture(model)

    def __call__(self, token: torch.Tensor) -> torch.Tensor:
        logits = self._step(token)
        self.queries.mul_(self.correlation).add_(torch.randn_like(self.queries), alpha=(1 - self.correlation**2) ** 0.5)
        return logits

    def change(self, steps: int = 6) -> float:
        """The share of the last layer's chosen rows that a step replaces."""
        chosen = []
        for _ in range(steps + 1):
            self(harness.random_ids(1))
            chosen.append(harness.selected(self._cache._session.attention))
        return sum(len(new - old) / len(new) for old, new in itertools.pairwise(chosen)) / steps

    def fetched(self) -> float:
        """The share of the last layer's candidates that were not hot at the latest step."""
        attention = self._cache._session.attention
        (device,) = attention._devices.values()
        device.settle()
        mailbox = device._decoders[1]
        return int(mailbox._bell.view(torch.int32)[3]) / (KV_HEADS * int(mailbox._notes[0, 6]))

    def tune(self, change: float) -> None:
        """The change goes about as the square root of what the correlation lacks of 1."""
        self.correlation = 0.95
        for _ in range(3):
            self.correlation = max(0.0, 1 - (1 - self.correlation) * (change / self.change()) ** 2)


def configure(cache: SparseCache, budget: int, hot: int) -> None:
    """Changes the settings of a filled cache, which saves filling another."""
    cache._session.options.budget, resident.HOT_PER_CANDIDATE = budget, hot
    for kept in cache._session.attention.residents(torch.device("cuda", 0)):
        kept._hot.clear()
        kept._provided.clear()


def kernel_microseconds(step: Callable[[torch.Tensor], torch.Tensor], tokens: int = 5) -> dict[str, float]:
    """Per layer. `fetch` is mostly the wait for the CPU.

    From Hopper on each kernel starts early, so its time includes waiting for the one before it.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        harness.token_seconds(step, tokens - 1)
    totals: dict[str, float] = collections.defaultdict(float)
    for event in profile.key_averages():
        ours = re.search(r"skv::.*::(\w+)_kernel", event.key)
        totals[ours[1] if ours else "model"] += event.device_time_total / tokens / LAYERS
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 128, 512, 1024], help="in units of 1,024")
    parser.add_argument("--change", type=float, default=0.30, help="from bench/captured.py")
    parser.add_argument("--kv-type", default="Q8_0")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    model, report = harness.llama_8b(), harness.Report(args.output, "gpu_decode")
    peers, correlations = {}, {}
    for length in args.lengths:
        peers[length] = report.add(
            setting="dense, cache in GPU memory", tokens=length * K, **harness.dense_token_seconds(model, length * K)
        )

    torch.cuda.set_per_process_memory_fraction(SMALL_CARD / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    cache = SparseCache(model.config, kv_type=args.kv_type, threads_num=args.threads)
    for length in args.lengths:
        harness.fill(cache, length * K)
        default = cpu.default_budget(1, length * K)
        for name, budget, change, hot in [
            ("default budget", BY_LENGTH, args.change, HOT),
            ("default budget, every row changes", BY_LENGTH, None, HOT),
            ("default budget, no hot rows", BY_LENGTH, args.change, 0),
            ("four times the budget", 4 * default, args.change, HOT),
        ]:
            configure(cache, budget, hot)
            walk = Walk(model, cache)
            if change and (length, budget) not in correlations:
                walk.tune(change)
                correlations[length, budget] = walk.correlation
            walk.correlation = correlations[length, budget] if change else 0.0
            ms = 1e3 * harness.token_seconds(walk, 40 if hot and change else 15)
            speed = {
                "ms": ms,
                "tokens_per_s": 1e3 / ms,
                "times_peer": peers[length]["ms"] / ms,
                "change": walk.change(3),
                "fetched": walk.fetched(),
            }
            held = {
                "budget": round(cache.stats()["tokens_attended"]),
                "gpu_gb": torch.cuda.max_memory_allocated() / 1e9,
            }
            report.add(setting=name, tokens=length * K, **speed, **held)
            cache.truncate(length * K)
    plot(report.rows, args.output / "gpu_decode.png")

    # Last, since the profiler slows every graph launch that follows it.
    for length in reversed(args.lengths):
        cache.truncate(length * K)
        configure(cache, BY_LENGTH, HOT)
        walk = Walk(model, cache)
        walk.correlation = correlations[length, BY_LENGTH]
        harness.token_seconds(walk, 15)  # fills the hot rows
        report.add(setting="microseconds per layer", tokens=length * K, **kernel_microseconds(walk))


if __name__ == "__main__":
    main()
