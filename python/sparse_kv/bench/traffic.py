"""The bytes that a model's steps read, a machine's bandwidths, and the speeds that follow from the two."""

from typing import Any, NamedTuple

import torch

from sparse_kv.bench.workloads import Roofline, median_seconds
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.core.native import cpu
from sparse_kv.cpu_infer import CPUInfer
from sparse_kv.engine.cost import bus_bytes_per_second
from sparse_kv.models.packing import active_weights

# The share of the candidates that a GPU is taken to lack. It is about SmolLM3's at 128K, with no spare memory.
FETCHED_SHARE = 0.08
# Several times any GPU's L2 cache, for two buffers together.
PROBE_BYTES, PROBE_COPIES = 128 << 20, 16


class Traffic(NamedTuple):
    """Bytes at one length of context."""

    weights: int  # that a decode step reads
    attention: int  # likewise: the sketch, the candidates' keys, and the attended rows
    fetched: int  # of those, what crosses the bus to a GPU
    cache: int  # all rows, which cross the bus for each chunk of a dense prefill


class Bandwidths(NamedTuple):
    """Bytes a second of the device's own memory and, for a GPU, of the bus."""

    memory: float
    bus: float | None = None

    def tokens_per_second(self, traffic: Traffic) -> float:
        """The most that decoding can reach without drafts. It leaves out arithmetic and launches."""
        waiting = traffic.fetched / self.bus if self.bus else 0
        return 1 / ((traffic.weights + traffic.attention) / self.memory + waiting)


def traffic_of(model: Any, cache: KVCache, length: int) -> Traffic:
    """Counts the bytes for a transformers model and its cache."""
    layout, options = cache.store.layout, cache.options
    row = cpu.block_bytes(layout) / options.block_size  # a token's keys and values in one layer
    sketch = cache.shape.kv_heads * cpu.sketch_bytes(layout) / cpu.TILE
    attention = fetched = rows = 0.0
    for layer, params in cache.params.items():
        reach = cpu.attend_range(options.selection(layer, params.sliding), options.block_size, 1, length)
        attended = reach.sink_end + reach.tokens + length - reach.window_begin
        attention += attended * row
        if reach.tokens:
            attention += length * sketch + (reach.candidates - reach.tokens) * row / 2
            fetched += FETCHED_SHARE * reach.candidates * row
        rows += min(length, params.sliding or length) * row
    used = [*active_weights(model), *((weight, 1) for weight in model.get_output_embeddings().parameters())]
    weights = sum(getattr(weight, "stored", weight).nbytes * share for weight, share in used)
    return Traffic(int(weights), int(attention), int(fetched), int(rows))


def measure_bandwidths(device: torch.device, threads: int) -> Bandwidths:
    """Times plain reads on a CPU, and copies within and to a GPU."""
    if device.type == "cpu":
        return Bandwidths(Roofline(CPUInfer(threads)).bandwidth())
    source, target = torch.empty(2, PROBE_BYTES, dtype=torch.uint8, device=device)

    def copies() -> None:
        for _ in range(PROBE_COPIES):
            target.copy_(source)
        torch.cuda.synchronize(device)

    memory = 2 * PROBE_COPIES * PROBE_BYTES / median_seconds(copies)  # a copy within the card reads and writes
    return Bandwidths(memory, bus_bytes_per_second(device))
