"""Attention without a model, for benchmarks and tests that make their own rows."""

from typing import Any, NamedTuple

import torch

from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.kv_cache import RowReader
from sparse_kv.cache.sequence import Sequence
from sparse_kv.hf.cache import SparseCache
from sparse_kv.ops.prefill import AttentionParams


class Rig(NamedTuple):
    """One sequence on a backend. Tensors are [tokens, heads, head_dim]."""

    backend: AttentionBackend
    sequence: Sequence

    @classmethod
    def of(cls, cache: SparseCache, like: torch.Tensor) -> "Rig":
        """The one sequence of a cache, made for its config's heads and this tensor's device."""
        session, shape = cache._session, cache._session.spec.shape
        session.conclude()
        return cls(session.open(1, (shape.kv_heads, shape.q_heads, shape.head_dim), like.is_cuda), session.sequences[0])

    def write(self, layer: int, past: int, k: torch.Tensor, v: torch.Tensor) -> None:
        self.backend.write(layer, self.sequence, past, k, v)

    def pieces(self, layer: int, begin: int, end: int, like: torch.Tensor) -> list[torch.Tensor]:
        """Reads the stored rows, as consecutive [2, tokens, kv_heads, head_dim]."""
        return list(RowReader(self.backend.cache, self.sequence).pieces(layer, begin, end, like))

    def attend(self, mode: Mode, past: int, *qkv: torch.Tensor, on_mass: Any = None) -> torch.Tensor:
        """Stores and attends in the first layer. `on_mass` is the ForwardBatch's."""
        q, k, v = qkv
        params = self.backend.cache.params[0] = AttentionParams(q.shape[2] ** -0.5)
        batch = ForwardBatch((BatchEntry(self.sequence, past, len(q), mode),), on_mass)
        if mode is Mode.DECODE and past >= 0:  # which rewinds to `past`
            return self.backend.decode(0, [self.sequence], qkv, batch, past)
        return self.backend.forward(0, q, k, v, params, batch)

    def selected(self, batch_size: int = 1) -> list[list[int]]:
        """Returns the positions that the CPU or the GPU attended at the latest step, for a batch's last sequence."""
        self.backend.synchronize()
        heads = self.backend.cache.store.native.selected()
        for device in self.backend.devices.values():
            heads = [sorted(a + b) for a, b in zip(heads, device.attended(batch_size), strict=True)]
        return heads
