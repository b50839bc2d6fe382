"""One rank's model and cache, carrying out the scheduler's orders."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from sparse_kv.attention import Row
from sparse_kv.core import pool
from sparse_kv.core.store import Store
from sparse_kv.engine import memory, packed
from sparse_kv.engine.config import COMPUTED, Config
from sparse_kv.engine.context import reset_context
from sparse_kv.engine.eviction import eviction_class
from sparse_kv.engine.graphs import Graphs, padded_size
from sparse_kv.engine.model import Model
from sparse_kv.engine.offload import DeviceBlocks, OffloadedAttention
from sparse_kv.engine.orders import PADDING, Chunk, Keep, Open
from sparse_kv.engine.sampling import sample
from sparse_kv.engine.selection import options_of
from sparse_kv.gpu.resident import recent_rows

# A dense decode of fewer tokens stays in the batch's one step, where the CPU attends what the GPU's window lacks.
# Reading blocks on the GPU takes dozens of calls from Python for each sequence and layer.
STREAMS_FROM = 8192


class Runner:
    def __init__(self, config: Config, device: torch.device, local_ranks: int = 1) -> None:
        self._offload, self._on_gpu = config.enable_cpu_offload, device.type == "cuda"
        self.model = model = Model(config, device)
        options = options_of(config, model.dtype)
        self.room = room = _least(memory.room(config, model, options, local_ranks), config, device)
        model.convolutions.make_room(room.sequences)
        # Rows of padding take a block for the length of a step.
        store = Store(
            model.shape, options, room.host_blocks + (padded_size(room.sequences) // 4 if self._on_gpu else 0)
        )
        blocks = DeviceBlocks(room.device_blocks, options.block_size, eviction_class(config.offload_policy)())
        self.attention = OffloadedAttention(store, pool.new_pool("threads", None, beside_gpu=self._on_gpu), blocks)
        self.rows: dict[int, Row] = {}
        self._graphs: Graphs | None = None
        if self._on_gpu:
            self.attention.device(device).transfer.resize(config.num_kv_buffers, config.num_transfer_streams)
            if self.attention.capturable:
                self._graphs = Graphs(model, self.attention, padded_size(room.sequences))
        self._replays = model.capturable and not config.enforce_eager and config.tensor_parallel_size == 1
        dense = not options.sparse and self.attention.capturable
        # Blocks that the user has asked for are used as soon as a sequence outgrows its latest rows.
        asked = self._offload and max(config.num_gpu_blocks, config.num_gpu_kvcache_blocks) != COMPUTED
        streams_from = recent_rows(store) if asked else STREAMS_FROM
        self._streams_from = streams_from if dense and (self._on_gpu or blocks.count) else None

    @torch.no_grad()
    def edit(self, edit: Open | Keep) -> None:
        number, convolutions = edit.request_id, self.model.convolutions
        if isinstance(edit, Open):
            if edit.source is None:
                self.rows[number] = Row(self.attention.store.native.new_sequence(True))
            else:
                self.rows[number] = dataclasses.replace(self.rows[edit.source], residents={}).clone()
                self.rows[number].truncate(edit.length)
            if convolutions.count:
                convolutions.open(number, edit.source, edit.length)
            return
        if convolutions.count:
            convolutions.keep(number, edit.length)
        if edit.length:
            self.rows[number].residents.clear()
            self.rows[number].truncate(edit.length)
        else:
            self.rows.pop(number, None)
        self.attention.blocks.release(edit.freed)

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk]) -> dict[int, int]:
        """The next token of each request that has a draw. A step that fails leaves every sequence as it was."""
        chunks = sorted(chunks, key=lambda chunk: (self._alone(chunk), len(chunk.token_ids) > 1, not chunk.is_decode))
        drawn = [(i, chunk.draw) for i, chunk in enumerate(chunks) if chunk.draw]
        try:
            with torch.cuda.device(self.model.device) if self._on_gpu else contextlib.nullcontext():
                logits = self._forward(chunks, [i for i, _ in drawn])
            tokens = sample(logits, [draw for _, draw in drawn]) if drawn else []
            self.model.convolutions.finish()
        except BaseException:
            self.model.convolutions.undo()
            for chunk in chunks:
                self.rows[chunk.request_id].truncate(chunk.past)
            raise
        finally:
            self.attention.rows = []
            reset_context()
        return {chunks[i].request_id: token for (i, _), token in zip(drawn, tokens, strict=True)}

    def _alone(self, chunk: Chunk) -> bool:
        return not chunk.is_decode or (self._streams_from is not None and chunk.past >= self._streams_from)

    def _forward(self, chunks: list[Chunk], wanted: list[int]) -> torch.Tensor:
        """The logits after the wanted chunks' last tokens."""
        attention, graphs = self.attention, self._graphs
        batch = [(chunk, self.rows[chunk.request_id]) for chunk in chunks]
        count = sum(not self._alone(chunk) for chunk in chunks)
        attention.blocks.plan(
            name for chunk in chunks[count:] for name in attention.final_blocks(chunk.blocks, chunk.past)
        )
        size = padded_size(count) if graphs else count
        only_decodes = count == len(chunks)
        replay = graphs is not None and self._replays and only_decodes and graphs.ready(size)
        if not replay:
            packed.describe(attention, self.model.layers[0], batch, self.model.device, self._offload)
        padded = [*chunks[:count], *[PADDING] * (size - count), *chunks[count:]]
        ids, positions = self._inputs(padded, graphs if only_decodes else None)
        rows = [row for _, row in batch[:count]]
        seated: Any = graphs.seated(rows) if graphs else contextlib.nullcontext(rows)
        with seated as together:
            attend = packed.Packed(attention, together, batch[count:])
            try:
                if graphs and replay:
                    logits = graphs.replay(attend, together)[:count]
                else:
                    ends = list(itertools.accumulate(len(chunk.token_ids) for chunk in padded))
                    last = [ends[i if i < count else i + size - count] - 1 for i in wanted or [0]]
                    logits = self.model.logits(attend, ids, positions, torch.tensor(last, device=ids.device))
                    attend.finish()
            except BaseException:
                with contextlib.suppress(Exception):
                    attention.settle()
                raise
            attention.settle()
        if graphs and only_decodes:
            graphs.ran(size)
        return logits

    def _inputs(self, chunks: list[Chunk], graphs: Graphs | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Token ids and positions. It also tells the convolutions of the batch."""
        convolutions = self.model.convolutions
        values = [
            [token for chunk in chunks for token in chunk.token_ids],
            [position for chunk in chunks for position in range(chunk.past, chunk.end)],
            convolutions.slots(chunks),
        ]
        ids, positions, slots = (
            graphs.inputs(values) if graphs else (torch.tensor(x, device=self.model.device) for x in values)
        )
        if convolutions.count:
            convolutions.begin(chunks, slots)
        return ids, positions


def _least(room: memory.Room, config: Config, device: torch.device) -> memory.Room:
    """Ranks follow one schedule, so all keep to the smallest room among them."""
    if config.tensor_parallel_size == 1:
        return room
    counts = torch.tensor(room, device=device)
    torch.distributed.all_reduce(counts, torch.distributed.ReduceOp.MIN)
    return memory.Room(*counts.tolist())
