"""Work for the CPU kernels at Llama-8B's shape. Times include the pool, over several times the last-level cache."""

import mmap
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import Layout
from sparse_kv.cpu_infer import CPUInfer, CPUInferKVCache

KV_HEADS, Q_HEADS, HEAD_DIM, BLOCK = 8, 32, 128, 128
BITS = {"FP16": 16, "BF16": 16, "Q8_0": 8.5, "Q4_0": 4.5}
TILE_BYTES = cpu.sketch_bytes(Layout(1, KV_HEADS, Q_HEADS, HEAD_DIM, BLOCK, 0, 0, False))
SKETCH_BYTES = TILE_BYTES * KV_HEADS / BLOCK  # per token
BUDGET = 2048
REPEATS = 7


@dataclass
class Timing:
    """A kernel's time, and the bytes that it must read."""

    name: str
    seconds: float  # per layer
    bytes: float  # that it must read

    @property
    def bandwidth(self) -> float:
        return self.bytes / self.seconds


def working_set() -> int:
    """Returns a number of bytes that is several times the CPU's largest cache."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 4 * max([64 << 20, *(int(file.read_text().strip().removesuffix("K")) << 10 for file in files)])


def layers_for(bytes_per_layer: float) -> int:
    """Returns how many layers of this size fill the working set."""
    return max(2, -int(-working_set() // bytes_per_layer))


def token_bytes(kv_type: str) -> float:
    return 2 * KV_HEADS * HEAD_DIM * BITS[kv_type] / 8


def median_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """Times some work, after one run to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def seconds_per_task(pool: CPUInfer, tasks: Sequence[cpu.Task], repeats: int = REPEATS) -> float:
    def work() -> None:
        for task in tasks:
            pool.submit(task)
        pool.sync()

    return median_seconds(work, repeats) / len(tasks)


@dataclass
class Probe:
    """Tasks to time, each of which stands for `layers` layers."""

    name: str
    pool: CPUInfer
    tasks: Sequence[cpu.Task]
    bytes: float
    layers: int = 1

    def timing(self, repeats: int = REPEATS) -> Timing:
        return Timing(self.name, seconds_per_task(self.pool, self.tasks, repeats) / self.layers, self.bytes)

    def on(self, pool: CPUInfer, note: str) -> "Probe":
        return replace(self, name=f"{self.name}, {note}", pool=pool)


def huge_pages(size: int) -> torch.Tensor:
    """Allocates bytes on huge pages, as the cache does."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Roofline:
    """Measures memory bandwidth by a plain read, in the best of several access patterns."""

    def __init__(self, pool: CPUInfer) -> None:
        data = huge_pages(working_set() >> 22 << 22).fill_(1)
        patterns = [(streams, fetch) for streams in (1, 2, 4, 8) for fetch in (False, True)]
        self._probes = [Probe("read", pool, [cpu.read_memory(data, *how)], len(data)) for how in patterns]

    def bandwidth(self) -> float:
        return max(probe.timing().bandwidth for probe in self._probes)

    def beside(self, probe: Probe, rounds: int = 5) -> tuple[Timing, float]:
        """Times a probe and the bandwidth in turns, since a shared machine's speed drifts."""
        turns = [[each.timing(1) for each in (probe, *self._probes)] for _ in range(rounds)]
        own, *reads = (sorted(each, key=lambda x: x.seconds)[rounds // 2] for each in zip(*turns, strict=True))
        return own, max(read.bandwidth for read in reads)


class Workload:
    """A cache of random rows."""

    def __init__(self, pool: CPUInfer, tokens: int, layers: int, q_heads: int = Q_HEADS, **config: Any) -> None:
        self.pool, self.layers, self.q_heads = pool, layers, q_heads
        blocks = -(-tokens // BLOCK)
        config |= {"block_len": BLOCK, "max_block_num": blocks, "max_thread_num": cpu.usable_cpus()}
        self.cache = CPUInferKVCache(self.layers, KV_HEADS, q_heads, HEAD_DIM, retrieval_type="SEPARATE", **config)
        self.table, self.tokens = torch.arange(blocks, dtype=torch.int32)[None], tokens
        span, start = min(blocks, 64), torch.zeros(1, dtype=torch.int32)
        rows = torch.randn(2, 1, (2 * span + 1) * BLOCK, KV_HEADS, HEAD_DIM).bfloat16()
        for first in range(0, blocks, span):
            some, shift = self.table[:, first : first + span], first // span * 977 % (span * BLOCK)
            k, v = rows[:, :, shift : shift + some.numel() * BLOCK]
            for layer in range(self.layers):
                pool.submit(self.cache.get_and_update_kvcache_fp16(k, v, layer, some, some.numel(), start, k.shape[1]))
        pool.sync()

    def tasks(
        self, q: torch.Tensor, topk: int | None = None, local: int | None = None, step: int = 0
    ) -> list[cpu.Task]:
        """Makes an attention task per layer. Each row of `q` is another sequence over the same blocks."""
        lengths = torch.full((len(q),), self.tokens, dtype=torch.int32)
        out, lse, table = torch.empty_like(q), torch.empty(q.shape[:3]), self.table.expand(len(q), -1)
        return [
            self.cache.attn(q, out, lse, layer, step, table, lengths, topk, 1, local) for layer in range(self.layers)
        ]

    def probe(
        self, name: str, size: float, topk: int | None = None, local: int | None = None, queries: int = 1
    ) -> Probe:
        tasks = [task for _ in range(queries) for task in self.tasks(query(1, self.q_heads), topk, local)]
        return Probe(f"{name}, {self.tokens >> 10}K", self.pool, tasks, size)


def query(batch: int, heads: int = Q_HEADS) -> torch.Tensor:
    return torch.randn(batch, 1, heads, HEAD_DIM).bfloat16()


def dense(pool: CPUInfer, kv_type: str, tokens: int) -> Probe:
    size = tokens * token_bytes(kv_type)
    return Workload(pool, tokens, layers_for(size), kv_type=kv_type).probe(f"dense {kv_type}", size)


def scan(pool: CPUInfer, tokens: int) -> Probe:
    """Makes a probe that estimates every token's score for every query head, and selects nothing."""
    layers, channels = layers_for(tokens * SKETCH_BYTES), HEAD_DIM // 2
    tile = [  # csrc/base/sketch_layout.h
        torch.randint(256, (BLOCK, channels * BLOCK // 4), dtype=torch.uint8),
        torch.randn(BLOCK, HEAD_DIM).half().view(torch.uint8),
        (torch.rand(BLOCK, channels) + 1).bfloat16().view(torch.uint8),
        torch.rand(BLOCK, HEAD_DIM).argsort()[:, :channels].byte(),
    ]
    tiles = huge_pages(int(layers * tokens * SKETCH_BYTES)).view(-1, BLOCK, TILE_BYTES).copy_(torch.cat(tile, 1))
    task = cpu.scan_memory(tiles.view(layers, -1, TILE_BYTES), torch.randn(4 * HEAD_DIM) * HEAD_DIM**-0.5)
    return Probe(f"sketch scan, {tokens >> 10}K", pool, [task], tokens * SKETCH_BYTES, layers)


def sketched(pool: CPUInfer, tokens: int) -> Workload:
    """Makes a sketched cache, which selects at even steps and reuses that selection at odd ones."""
    layers, batch = layers_for(tokens * SKETCH_BYTES), tokens // BUDGET
    return Workload(pool, tokens, layers, kv_type="Q8_0", anchor_type="SKETCH", token_step=2, max_batch_size=batch)


def gathered(workload: Workload) -> Probe:
    """Makes a probe that attends scattered rows, already chosen, and a block each of sink and window."""
    size = (BUDGET + 2 * BLOCK) * token_bytes("Q8_0")
    batch = min(workload.tokens // BUDGET, -(-layers_for(size) // workload.layers))
    q = query(batch)
    for task in workload.tasks(q, BUDGET // BLOCK, 1):
        workload.pool.submit(task)
    return Probe(
        f"{BUDGET:,} gathered rows per head, Q8_0",
        workload.pool,
        workload.tasks(q, BUDGET // BLOCK, 1, step=1),
        size,
        batch,
    )


def scattered(pool: CPUInfer, tokens: int) -> Probe:
    """Makes a probe that only reads rows as large and as far apart as the gathered ones."""
    size, apart = int(token_bytes("Q8_0")) // KV_HEADS, max(1, tokens // BUDGET)
    rows = huge_pages(max(working_set() // size, tokens * KV_HEADS) * size).fill_(1).view(-1, size)
    passes = torch.randperm(len(rows) // apart * apart, dtype=torch.int32).view(apart, -1).sort().values
    layers = passes.numel() // (BUDGET * KV_HEADS)
    task = cpu.read_scattered(rows, passes.flatten()[: layers * BUDGET * KV_HEADS])
    return Probe("reading such rows, and no more", pool, [task], BUDGET * token_bytes("Q8_0"), layers)


def sketch_steps(workload: Workload) -> tuple[Probe, Probe]:
    """Makes probes of two whole steps: one so small that it is nearly all scan and threshold, and a full one."""
    row, sketch = token_bytes("Q8_0"), workload.tokens * SKETCH_BYTES
    return (
        workload.probe("SKETCH step, 384 tokens", sketch + 4.5 * BLOCK * row, 1, 0),
        workload.probe(
            f"SKETCH step, {BUDGET:,} tokens", sketch + (1.5 * BUDGET - BLOCK) * row, BUDGET // BLOCK - 2, 1, 2
        ),
    )


def quest_step(pool: CPUInfer, tokens: int) -> Probe:
    size = 20 * BLOCK * token_bytes("Q8_0") + tokens / BLOCK * token_bytes("FP16")
    workload = Workload(pool, tokens, layers_for(8 * size), kv_type="Q8_0", anchor_type="QUEST")
    return workload.probe("QUEST step, 2,560 tokens", size, 16, 3, queries=8)
