"""What reading a prompt will take on this machine, and whether dense attention would be a real wait."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.core.native import cpu
from sparse_kv.engine.memory_plan import MemoryPlan
from sparse_kv.engine.options import EngineOptions
from sparse_kv.models.packing import active_weights

# The side of the matrices that measure a device, and the share of that speed that a model reaches.
PROBE_SIZE, EFFICIENCY = {"cpu": 768, "cuda": 4096}, 0.75
BUS_PROBE_BYTES = 32 << 20
# Roughly, the share of dense attention's time that SKETCH_PREFILL takes on a long text.
SKETCH_SHARE = 0.35
# Under `auto`, attention is sparse where the dense one would take longer than this.
PROMPT_SECONDS, QUESTION_SECONDS = 60.0, 0.25


def operations_per_second(dtype: torch.dtype, device: torch.device) -> float:
    """Estimates a model's speed from how fast the device multiplies now."""
    matrix = torch.ones([PROBE_SIZE[device.type]] * 2, dtype=dtype, device=device)
    return EFFICIENCY * 2 * len(matrix) ** 3 / _least_seconds(lambda: matrix @ matrix)


def bus_bytes_per_second(device: torch.device) -> float:
    host = torch.zeros(BUS_PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    return BUS_PROBE_BYTES / _least_seconds(lambda: host.to(device, non_blocking=True))


def _least_seconds(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work().view(-1)[0].item()  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times)


class ReadingCost:
    """Counts the arithmetic of a reading: the same for each token in the weights, and growing in attention."""

    def __init__(self, model: Any, cache: KVCache) -> None:
        self._per_token = 2 * sum(weight.numel() * share for weight, share in active_weights(model))
        self._per_pair = 4 * cache.shape.q_heads * cache.shape.head_dim
        self._windows = [params.sliding for params in cache.params.values()]
        self._row_bytes = cpu.block_bytes(cache.store.layout) / cache.options.block_size
        self._dtype, self._device = model.dtype, model.device

    @functools.cached_property
    def speed(self) -> float:
        return operations_per_second(self._dtype, self._device)

    def operations(self, tokens: int, sketch: bool = False) -> float:
        """Returns those that a document's first tokens take, densely or with SKETCH_PREFILL."""
        reaches = (min(window, tokens) for window in self._windows if window)
        sliding = self._per_pair * sum(reach * (tokens - reach / 2) for reach in reaches)
        return self._per_token * tokens + sliding + self._full_attention(tokens) * (SKETCH_SHARE if sketch else 1)

    def attention_seconds(self, begin: int, end: int) -> float:
        """Estimates the time of a stretch of tokens' dense attention, in the layers that could be sparse."""
        return (self._full_attention(end) - self._full_attention(begin)) / self.speed

    def row_bytes(self, tokens: int) -> float:
        """Returns the stored bytes that those layers read."""
        return self._windows.count(0) * tokens * self._row_bytes

    def _full_attention(self, tokens: int) -> float:
        return self._per_pair * self._windows.count(0) * tokens**2 / 2


class DenseWaits:
    """Says whether a prompt is worth reading sparsely. Without `auto` it always is, as far as the options allow."""

    def __init__(self, options: EngineOptions, plan: MemoryPlan, model: Any, cache: KVCache) -> None:
        self._options, self._spare_bytes, self.cost = options, plan.gpu_spare_bytes, ReadingCost(model, cache)
        crosses = options.extend_tokens == "auto" and model.device.type == "cuda"
        self._bus = bus_bytes_per_second(model.device) if crosses else None

    def for_prompt(self, begin: int, end: int) -> bool:
        return self._options.prefill != "auto" or self.cost.attention_seconds(begin, end) > PROMPT_SECONDS

    def for_question(self, past: int, tokens: int) -> bool:
        """On a GPU the wait is also for the bus, unless the spare memory holds all the rows."""
        if self._options.extend_tokens != "auto":
            return True
        size = self.cost.row_bytes(past)
        crossing = size / self._bus if self._bus and size > self._spare_bytes else 0
        return max(crossing, self.cost.attention_seconds(past, past + tokens)) > QUESTION_SECONDS
