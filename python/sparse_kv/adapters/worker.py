"""The worker behind `LLM`'s Config. It adds nano-vllm's GPU blocks and its Context."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from sparse_kv.adapters import context
from sparse_kv.adapters.eviction import EvictionPolicy
from sparse_kv.adapters.offload import DeviceBlocks, OffloadReader
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.engine import worker
from sparse_kv.engine.commands import Command, ScheduledChunk, Trim
from sparse_kv.engine.model import Model
from sparse_kv.gpu.sizes import recent_rows
from sparse_kv.models.graphs import GraphRunner


class OffloadWorker(worker.Worker):
    """Keeps copies of blocks on the model's device, and describes each pass to users' hooks and policies."""

    def __init__(self, eviction: type[EvictionPolicy], model: Model, device: torch.device, local_ranks: int) -> None:
        super().__init__(model, device, local_ranks)
        options, self._offload = self.cache.options, model.options.enable_cpu_offload
        self.blocks = DeviceBlocks(self.plan.device_blocks, options.block_size, eviction())
        if self.blocks.count and self.backend.capturable and not options.sparse:
            self._streams_from = worker.STREAMS_FROM
            # In a graph, the step's own kernel reads the blocks, if they need no padding.
            plain = not options.key_transform and self.spec.shape.head_dim % 16 == 0
            self.backend.paged = plain and isinstance(self._runner, GraphRunner)
        if self._streams_from and self._offload and model.options.num_gpu_blocks is not None:
            self._streams_from = recent_rows(options)  # blocks that were asked for serve as soon as they can

    def apply(self, command: Command) -> Any:
        if isinstance(command, Trim):
            self.blocks.release(command.freed)
        return super().apply(command)

    def _mode(self, chunk: ScheduledChunk) -> Mode:
        paged = chunk.is_decode and self.backend.paged and chunk.past // self.blocks.size <= self.blocks.count
        return Mode.DECODE if paged else super()._mode(chunk)

    def _entry(self, chunk: ScheduledChunk) -> BatchEntry:
        entry = super()._entry(chunk)
        reads = self.backend.paged or entry.mode not in (Mode.DECODE, Mode.EXTEND)
        return entry._replace(reader=OffloadReader(self.cache, entry.sequence, self.blocks, chunk)) if reads else entry

    @contextlib.contextmanager
    def _running(self, chunks: list[ScheduledChunk], entries: list[BatchEntry], batch: ForwardBatch) -> Iterator[None]:
        readers = [(x.mode, x.reader) for x in entries if isinstance(x.reader, OffloadReader)]
        self.blocks.plan(name for _, reader in readers for name in reader.names)
        for mode, reader in readers:
            if mode is Mode.DECODE:
                reader.page_in(self._like)
        try:
            if not self._runner.has_graph(batch):
                context.describe(self.cache, chunks, entries, self.device, self.blocks if self._offload else None)
                if isinstance(self._runner, GraphRunner) and entries[-1].mode is not Mode.PREFILL:
                    context.get_context()  # the step may be captured, and a hook could make no tensor then
            yield
        finally:
            context.reset_context()
