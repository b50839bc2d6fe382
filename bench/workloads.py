"""Work for the CPU kernels at Llama-8B's shape, and for what they are compared with.

Every figure rotates through several times more data than the last-level cache holds, and includes the pool.
"""

import mmap
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparse_kv.core.native import cpu
from sparse_kv.cpu_infer import CPUInfer, CPUInferKVCache

KV_HEADS, Q_HEADS, HEAD_DIM, BLOCK = 8, 32, 128, 128
BITS = {"FP16": 16, "BF16": 16, "Q8_0": 8.5, "Q4_0": 4.5}
SKETCH_BYTES = cpu.sketch_bytes((1, KV_HEADS, Q_HEADS, HEAD_DIM, BLOCK, 0, 0, False)) * KV_HEADS / BLOCK  # per token
REPEATS = 7


@dataclass
class Timing:
    name: str
    seconds: float  # per layer
    bytes: float  # that it must read

    @property
    def bandwidth(self) -> float:
        return self.bytes / self.seconds


def last_level_cache() -> int:
    """In bytes."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=64 << 20)


def working_set() -> int:
    return max(256 << 20, 4 * last_level_cache())


def layers_for(bytes_per_layer: float) -> int:
    """Enough that a pass which reads this much of each fills the working set."""
    return max(2, -int(-working_set() // bytes_per_layer))


def token_bytes(kv_type: str) -> float:
    return 2 * KV_HEADS * HEAD_DIM * BITS[kv_type] / 8


def median_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """After one run to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def seconds_per_task(pool: CPUInfer, tasks: Sequence[cpu.Task]) -> float:
    def work() -> None:
        for task in tasks:
            pool.submit(task)
        pool.sync()

    return median_seconds(work) / len(tasks)


def read_bandwidth(pool: CPUInfer) -> Timing:
    """The best of several access patterns, on huge pages as the cache uses."""
    memory = mmap.mmap(-1, working_set(), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.uint8).fill_(1)
    patterns = [(streams, fetch) for streams in (1, 2, 4, 8) for fetch in (False, True)]
    return Timing("read", min(seconds_per_task(pool, [cpu.read_memory(data, *how)]) for how in patterns), len(data))


class Workload:
    """A cache of random rows."""

    def __init__(self, pool: CPUInfer, tokens: int, layers: int, **config: Any) -> None:
        self.pool, self.layers = pool, layers
        blocks = -(-tokens // BLOCK)
        sizes = {"block_len": BLOCK, "max_block_num": blocks, "max_thread_num": pool.thread_num}
        self.cache = CPUInferKVCache(
            self.layers, KV_HEADS, Q_HEADS, HEAD_DIM, retrieval_type="SEPARATE", **sizes, **config
        )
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
        """One per layer. Each row of `q` is another sequence over the same blocks."""
        lengths = torch.full((len(q),), self.tokens, dtype=torch.int32)
        out, lse, table = torch.empty_like(q), torch.empty(q.shape[:3]), self.table.expand(len(q), -1)
        return [
            self.cache.attn(q, out, lse, layer, step, table, lengths, topk, 1, local) for layer in range(self.layers)
        ]

    def seconds(self, topk: int | None = None, local: int | None = None, queries: int = 1) -> float:
        return seconds_per_task(self.pool, [task for _ in range(queries) for task in self.tasks(query(), topk, local)])


def query(batch: int = 1) -> torch.Tensor:
    return torch.randn(batch, 1, Q_HEADS, HEAD_DIM).bfloat16()


def dense(pool: CPUInfer, kv_type: str, tokens: int) -> Timing:
    size = tokens * token_bytes(kv_type)
    return Timing(
        f"dense {kv_type}, {tokens >> 10}K", Workload(pool, tokens, layers_for(size), kv_type=kv_type).seconds(), size
    )


def torch_dense(tokens: int) -> Timing:
    """At its best: the fastest dtype, with the query group folded into the length."""
    timings = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        k = torch.randn(2, 1, KV_HEADS, tokens, HEAD_DIM, dtype=dtype)
        layers = [k.clone() for _ in range(layers_for(k.nbytes))]
        q = torch.randn(1, KV_HEADS, Q_HEADS // KV_HEADS, HEAD_DIM, dtype=dtype)

        def work(q: torch.Tensor = q, layers: list[torch.Tensor] = layers) -> None:
            for keys, values in layers:
                torch.nn.functional.scaled_dot_product_attention(q, keys, values)

        name = f"torch {str(dtype).removeprefix('torch.')}, {tokens >> 10}K"
        timings.append(Timing(name, median_seconds(work, 3) / len(layers), k.nbytes))
    return min(timings, key=lambda timing: timing.seconds)


def gathered(pool: CPUInfer, tokens: int, rows: int = 2048) -> Timing:
    """Attention over scattered rows that are already chosen."""
    size = (rows + 2 * BLOCK) * token_bytes("Q8_0")
    batch = -int(-tokens // rows)
    config = {"kv_type": "Q8_0", "anchor_type": "SKETCH", "token_step": 2, "max_batch_size": batch}
    workload, q = Workload(pool, tokens, layers_for(batch * size / 2), **config), query(batch)
    for task in workload.tasks(q, rows // BLOCK, 1):
        pool.submit(task)
    seconds = seconds_per_task(pool, workload.tasks(q, rows // BLOCK, 1, step=1)) / batch
    return Timing(f"{rows:,} gathered rows per head, Q8_0", seconds, size)


def sparse_steps(pool: CPUInfer, tokens: int, budget: int = 2048) -> Iterator[Timing]:
    """Whole steps, selection included."""
    label, row, sketch = f"{tokens >> 10}K", token_bytes("Q8_0"), tokens * SKETCH_BYTES
    workload = Workload(pool, tokens, layers_for(sketch), kv_type="Q8_0", anchor_type="SKETCH")
    yield Timing(f"sketch scan and threshold, {label}", workload.seconds(1, 0), sketch + 3.5 * BLOCK * row)
    seconds = workload.seconds(budget // BLOCK - 2, 1, queries=2)
    yield Timing(f"SKETCH step, {budget:,} tokens, {label}", seconds, sketch + (1.5 * budget - BLOCK) * row)


def quest_step(pool: CPUInfer, tokens: int) -> Timing:
    size = 20 * BLOCK * token_bytes("Q8_0") + tokens / BLOCK * token_bytes("FP16")
    workload = Workload(pool, tokens, layers_for(8 * size), kv_type="Q8_0", anchor_type="QUEST")
    return Timing(f"QUEST step, 2,560 tokens, {tokens >> 10}K", workload.seconds(16, 3, queries=8), size)
