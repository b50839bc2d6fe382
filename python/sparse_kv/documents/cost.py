"""What reading a document will take, in time and in memory."""

import time

import torch

from sparse_kv.engine.engine import Engine
from sparse_kv.models.packing import active_weights
from sparse_kv.policies.sketch_prefill import SketchPrefillPolicy

# The side of the matrices that measure a device, and the share of that speed that a model reaches.
PROBE_SIZE, EFFICIENCY = {"cpu": 768, "cuda": 4096}, 0.75
# Roughly, the share of dense attention's time that SKETCH_PREFILL takes on a long text.
SKETCH_SHARE = 0.3


class ReadingCost:
    """Counts the arithmetic of a reading: the same for each token in the weights, and growing in attention."""

    def __init__(self, engine: Engine, sketch: bool = False) -> None:
        """With `sketch`, it counts as if the engine had SKETCH_PREFILL."""
        model, cache = engine.info.weights, engine.info.cache
        self._per_token = 2 * sum(weight.numel() * share for weight, share in active_weights(model))
        self._per_pair = 4 * cache.shape.q_heads * cache.shape.head_dim
        self._windows = [params.sliding for params in cache.params.values()]
        sketch |= cache.policy is not None and isinstance(cache.policy.prefill, SketchPrefillPolicy)
        self._full_share = SKETCH_SHARE if sketch else 1
        self.cache_bytes = cache.store.bytes_for
        self._like = torch.empty(0, dtype=model.dtype, device=model.device)

    def operations(self, tokens: int) -> float:
        """Returns those that a document's first tokens take."""
        reaches = (min(window, tokens) for window in self._windows)
        pairs = (reach * (tokens - reach / 2) if reach else self._full_share * tokens**2 / 2 for reach in reaches)
        return self._per_token * tokens + self._per_pair * sum(pairs)

    def seconds(self, begin: int, end: int) -> float:
        """Estimates the time for a stretch of tokens, from how fast the device multiplies now."""
        matrix, times = self._like.new_ones([PROBE_SIZE[self._like.device.type]] * 2), []
        for _ in range(4):
            start = time.perf_counter()
            float((matrix @ matrix)[0, 0])  # which waits for a GPU
            times.append(time.perf_counter() - start)
        return (self.operations(end) - self.operations(begin)) * min(times) / (2 * len(matrix) ** 3 * EFFICIENCY)
