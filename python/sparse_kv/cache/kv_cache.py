"""The KV cache that all front ends share, and reading a sequence's rows back from it."""

import contextlib
from collections import abc
from collections.abc import Iterator

import torch

from sparse_kv.cache.sequence import Sequence
from sparse_kv.core import memory, pool
from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore
from sparse_kv.gpu import partial
from sparse_kv.gpu.hot_rows import HotRows
from sparse_kv.gpu.transfer import Transfer
from sparse_kv.ops.pattern import Pattern
from sparse_kv.ops.prefill import AttentionParams
from sparse_kv.policies.runner import PolicyRunner

# Earlier tokens are decoded this many at a time for a prefill on the CPU.
CPU_PIECE = 4096


class KVCache:
    """Blocks in host memory, the threads that work on them, and the transfer ring of each GPU.

    Its layers are a model's attention layers alone. `policy_layers` has, for each of the model's layers, the cache's
    index or None, where a policy should see the model's numbers.
    """

    def __init__(
        self, store: BlockStore, workers: cpu.Pool, policy_layers: abc.Sequence[int | None] | None = None
    ) -> None:
        self.store, self.workers, self.options, self.shape = store, workers, store.options, store.shape
        self.policy = None if self.options.policy is None else PolicyRunner(self.options.policy, store, policy_layers)
        self.params: dict[int, AttentionParams] = {}  # by layer, as the model has called it
        self._transfers: dict[torch.device, Transfer] = {}

    def run(self, task: cpu.Task) -> None:
        pool.run(self.workers, task)

    def transfer(self, device: torch.device) -> Transfer:
        if device not in self._transfers:
            self._transfers[device] = Transfer(self.store, self.workers, device)
        return self._transfers[device]

    def release_pages(self) -> None:
        """Gives the memory of free blocks back to the system. Nothing may be in flight."""
        if self.store.native.holds_free_pages():
            for transfer in self._transfers.values():
                transfer.release_pins()
            self.store.native.release_free_pages()
            memory.trim_heap()

    def reset_policy(self) -> None:
        if self.policy is not None:
            self.policy.reset()


class RowReader:
    """Reads one sequence's stored keys and values onto the device of a tensor, in that tensor's dtype."""

    def __init__(self, cache: KVCache, sequence: Sequence) -> None:
        self.cache, self.sequence = cache, sequence

    def pieces(self, layer: int, begin: int, end: int, like: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields the rows of [begin, end) as consecutive [2, tokens, kv_heads, head_dim]."""
        cache, batch = self.cache, self.sequence.as_batch()
        if like.is_cuda:
            transfer, hot = cache.transfer(like.device), self._hot_rows(layer, like)
            copier = None if hot is None else hot.copier(layer, transfer, end)
            yield from transfer.pieces(batch, layer, begin, end, like.dtype, copier)
            return
        for first in range(begin, end, CPU_PIECE):
            yield cache.store.read(cache.workers, batch, layer, first, min(first + CPU_PIECE, end), like.dtype)

    def partial_pieces(
        self, layer: int, end: int, pattern: Pattern | None, like: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        """As `pieces`, but only the blocks that a pattern needs cross the bus, or with no pattern only the keys."""
        if like.is_cpu or not end:
            return self.pieces(layer, 0, end, like)
        store, transfer = self.cache.store, self.cache.transfer(like.device)
        if pattern is None:
            copier = partial.keys_only(transfer, store)
        else:
            copier = partial.chosen_blocks(transfer, store, pattern.needed(store.options.block_size))
        return transfer.pieces(self.sequence.as_batch(), layer, 0, end, like.dtype, copier)

    def prefilling(
        self, layer: int, past: int, like: torch.Tensor, dense: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds a layer's prefill. A `dense` one reads every earlier token, so a GPU's copies start at once."""
        if not (dense and like.is_cuda) or past > self.sequence.native.length(layer) or self._hot_rows(layer, like):
            return contextlib.nullcontext()
        return self.cache.transfer(like.device).reading_ahead(self.sequence.as_batch(past), layer, past)

    def _hot_rows(self, layer: int, like: torch.Tensor) -> HotRows | None:
        """Returns the sequence's hot rows, if they can spare a layer's rows the bus."""
        state = self.sequence.gpu.get(like.device)
        return state.hot if state is not None and state.hot.may_hold(layer) else None
