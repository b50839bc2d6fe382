"""Time per whole token from host RAM, beside dense attention with the whole cache in GPU memory.

Random weights do not select as a real model does, so the queries are replaced by a random walk over random keys.
That scatters the chosen rows, and the walk's step sets how many of them change from token to token.

Graphs get slower from about a process's fourth, so each peer has its own process, and one graph serves all lengths.
"""

import argparse
import collections
import itertools
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import harness
from harness import LAYERS, K
from sparse_kv.bench import plots
from sparse_kv.bench.workloads import KV_HEADS
from sparse_kv.core.native import cpu
from sparse_kv.core.options import BY_LENGTH
from sparse_kv.evaluation.forcing import ForcedCache
from sparse_kv.gpu import state

SMALL_CARD = 23.5 * 2**30  # what a 24 GB card leaves beside the CUDA context
CHANGE = 0.30  # of the chosen rows at each step: bench/captured.py
HOT = state.HOT_PER_CANDIDATE


class Walk(harness.WalkingQueries):
    """Decode steps whose queries have a set correlation with those of the step before."""

    def __init__(self, model: Any, cache: ForcedCache) -> None:
        super().__init__(model)
        self._cache, self._step = cache, cache.capture(model)

    def __call__(self, token: torch.Tensor) -> torch.Tensor:
        logits = self._step(token)
        self.advance()
        return logits

    def change(self, steps: int = 6) -> float:
        """Measures the share of the last layer's chosen rows that a step replaces."""
        chosen = []
        for _ in range(steps + 1):
            self(harness.random_ids(1))
            chosen.append(harness.selected(harness.rig_of(self._cache)))
        return sum(len(new - old) / len(new) for old, new in itertools.pairwise(chosen)) / steps

    def fetched(self) -> float:
        """Returns the share of the last layer's candidates that were not hot at the latest step."""
        (device,) = harness.rig_of(self._cache).backend.devices.values()
        device.synchronize()
        mailbox = device._decoders[1]
        return int(mailbox._bell.view(torch.int32)[3]) / (
            KV_HEADS * int(mailbox._step_info[0, cpu.STEP_INFO_FIELDS.index("rescored")])
        )

    def tune(self, change: float) -> None:
        """Sets the correlation that gives this change, which goes about as the square root of 1 - correlation."""
        self.correlation = 0.95
        for _ in range(3):
            self.correlation = max(0.0, 1 - (1 - self.correlation) * (change / self.change()) ** 2)


def configure(cache: ForcedCache, budget: int, hot: int) -> None:
    """Changes the settings of a filled cache, which saves filling another."""
    backend, sequence = harness.rig_of(cache)
    object.__setattr__(backend.options, "budget", budget)
    state.HOT_PER_CANDIDATE = hot
    for kept in sequence.gpu.values():
        kept._hot.clear()
        kept._provided.clear()


def kernel_microseconds(step: Callable[[torch.Tensor], torch.Tensor], tokens: int = 5) -> dict[str, float]:
    """Returns each kernel's time per layer. `fetch` is mostly the wait for the CPU."""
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


def peer(tokens: int) -> dict[str, Any]:
    return harness.dense_token_seconds(harness.llama_8b(), tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 128, 512, 1024], help="in units of 1,024")
    parser.add_argument("--change", type=float, default=CHANGE)
    parser.add_argument("--kv-type", default="Q8_0")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, lengths = harness.Report(args.output, "gpu_decode"), sorted(K * length for length in args.lengths)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as apart:
        peers = {
            tokens: report.add(setting="dense, cache in GPU memory", tokens=tokens, **row)
            for tokens, row in zip(lengths, apart.map(peer, lengths), strict=True)
        }

    torch.cuda.set_per_process_memory_fraction(SMALL_CARD / torch.cuda.mem_get_info()[1])
    model = harness.llama_8b()
    cache, correlations = ForcedCache(model.config, kv_type=args.kv_type, threads_num=args.threads), {}

    def measure(name: str, walk: Walk, tokens: int, steps: int) -> None:
        ms = 1e3 * harness.token_seconds(walk, steps)
        speed = {"ms": ms, "tokens_per_s": 1e3 / ms, "times_peer": peers[tokens]["ms"] / ms}
        rows = {"change": walk.change(3), "fetched": walk.fetched(), "budget": round(cache.stats()["tokens_attended"])}
        report.add(setting=name, tokens=tokens, **speed, **rows, gpu_gb=torch.cuda.max_memory_allocated() / 1e9)
        cache.truncate(tokens)

    walk = Walk(model, cache)
    for tokens in lengths:
        harness.fill(cache, tokens)
        configure(cache, BY_LENGTH, HOT)
        walk.tune(args.change)
        correlations[tokens] = walk.correlation
        measure("default budget", walk, tokens, 60)
        walk.correlation = 0.0
        measure("default budget, every row changes", walk, tokens, 15)
        configure(cache, BY_LENGTH, 0)
        measure("default budget, no hot rows", walk, tokens, 15)
    for tokens in reversed(lengths):
        cache.truncate(tokens)
        configure(cache, 4 * cpu.default_budget(1, tokens), HOT)
        walk = Walk(model, cache)
        walk.tune(args.change)
        measure("four times the budget", walk, tokens, 20)
    plot(report.rows, args.output / "gpu_decode.png")

    # Last, since the profiler slows every graph launch that follows it.
    walk = Walk(model, cache)
    for tokens in lengths:
        harness.fill(cache, tokens)
        configure(cache, BY_LENGTH, HOT)
        walk.correlation = correlations[tokens]
        harness.token_seconds(walk, 15)  # fills the hot rows
        report.add(setting="microseconds per layer", tokens=tokens, **kernel_microseconds(walk))


if __name__ == "__main__":
    main()
