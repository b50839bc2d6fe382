"""Attention for a batch of sequences over a store: the one entry behind the doors that take a model's tensors."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence

import torch

from sparse_kv.core import pool
from sparse_kv.core.native import cpu
from sparse_kv.core.store import Batch, Store
from sparse_kv.gpu import partial, streams
from sparse_kv.gpu.decoder import Step
from sparse_kv.gpu.device import Device
from sparse_kv.gpu.resident import Resident
from sparse_kv.ops import importance
from sparse_kv.ops.history import History
from sparse_kv.ops.pattern import Pattern
from sparse_kv.ops.prefill import Scoring
from sparse_kv.policies.base import PolicyContext
from sparse_kv.policies.runner import Heard, Runner, choose
from sparse_kv.row import Row

# Earlier tokens are decoded this many at a time for a prefill on the CPU.
CPU_PIECE = 4096


class Attention:
    """Prefill takes one row as [tokens, heads, head_dim], and a decode step the first rows, one token each."""

    def __init__(self, store: Store, workers: cpu.Pool) -> None:
        self.store, self.workers, self.options = store, workers, store.options
        self.rows: list[Row] = []
        self.table: torch.Tensor | None = None  # None: sequences take blocks as they grow
        self._devices: dict[torch.device, Device] = {}
        self._runner = Runner.of(store)

    @property
    def capturable(self) -> bool:
        """Whether a decode step can run without Python, as it must in a CUDA graph."""
        return self._runner is None or not (self._runner.listens or self._runner.decode is not None)

    def reset_policy(self) -> None:
        if self._runner is not None:
            self._runner.reset()

    def add_rows(self, count: int) -> None:
        """Makes sure of at least `count` rows."""
        while len(self.rows) < count:
            self.rows.append(Row(self.store.native.new_sequence(self.table is None)))

    def batch(self, first: int, end: int, past: torch.Tensor | int = -1) -> Batch:
        table = None if self.table is None else self.table[first:end]
        sequences = [row.sequence for row in self.rows[first:end]]
        return Batch(sequences, past, table, max_length=self.options.max_seq_len)

    def device(self, where: torch.device) -> Device:
        if where not in self._devices:
            self._devices[where] = Device(self.store, self.workers, where)
        return self._devices[where]

    def residents(self, where: torch.device, count: int | None = None) -> list[Resident]:
        """What the first rows keep on a GPU."""
        for row in self.rows[:count]:
            if where not in row.residents:
                row.residents[where] = self.device(where).new_resident()
        return [row.residents[where] for row in self.rows[:count]]

    def wake(self, layer: int, like: torch.Tensor) -> None:
        """Moves what loaded rows have for a layer to its GPU, whose place and dtype only a call shows."""
        for b, row in enumerate(self.rows):
            if layer in row.waiting and not streams.capturing(like.device):
                resident = self.residents(like.device, b + 1)[b]
                stored = functools.partial(self.pieces, layer, b, like=like)
                with streams.scope(like.device):
                    row.waiting[layer].install(self.store, resident, layer, like.dtype, stored)
                del row.waiting[layer]

    def settle(self) -> None:
        """Waits for what the GPUs have in flight, and raises what went wrong in it."""
        for device in self._devices.values():
            device.settle()
        self.workers.sync()

    def raise_failed_step(self) -> None:
        """A GPU's step fails after its call has returned. This raises its error, and waits only if there is one."""
        for device in self._devices.values():
            device.check()

    def check(self, layer: int, pasts: Sequence[int], k: torch.Tensor, v: torch.Tensor) -> None:
        """Refuses a batch of chunks as a whole, before any row is written. One row's write checks itself."""
        if len(pasts) > 1:
            self.settle()
            self.store.check_values(k, v)
            batch = self.batch(0, len(pasts), torch.tensor(pasts, dtype=torch.int32, device="cpu"))
            pool.run(self.workers, self.store.native.claim(batch, layer, k.shape[1], False))

    def write(self, layer: int, b: int, past: int, k: torch.Tensor, v: torch.Tensor) -> None:
        self._unhear(layer, b, past)
        if k.is_cuda:
            self.wake(layer, k)
            self.device(k.device).write(self.batch(b, b + 1, past), self.residents(k.device), b, layer, k, v)
        else:
            self.settle()
            pool.run(self.workers, self.store.native.write(self.batch(b, b + 1, past), layer, k[None], v[None]))

    def pieces(self, layer: int, b: int, begin: int, end: int, like: torch.Tensor) -> Iterator[torch.Tensor]:
        """Stored keys and values, as consecutive [2, tokens, kv_heads, head_dim] with `like`'s dtype and device."""
        row = self.batch(b, b + 1)
        if like.is_cuda:
            yield from self.device(like.device).transfer.pieces(row, layer, begin, end, like.dtype)
            return
        for first in range(begin, end, CPU_PIECE):
            yield self.store.read(self.workers, row, layer, first, min(first + CPU_PIECE, end), like.dtype)

    def partial_pieces(
        self, layer: int, b: int, end: int, pattern: Pattern | None, like: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        """As `pieces`, but only the blocks that a pattern needs cross the bus, or with none, only the keys."""
        if like.is_cpu or not end:
            return self.pieces(layer, b, 0, end, like)
        transfer = self.device(like.device).transfer
        if pattern is None:
            carry = partial.keys_only(transfer, self.store)
        else:
            carry = partial.chosen_blocks(transfer, self.store, pattern.needed(self.options.block_size))
        return transfer.pieces(self.batch(b, b + 1), layer, 0, end, like.dtype, carry)

    def prefill(
        self,
        layer: int,
        b: int,
        past: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
        remaining: int = 0,
    ) -> torch.Tensor:
        """Stores a chunk at `past`, and returns its causal attention over all tokens so far.

        `remaining` counts the prompt's tokens after these, where the caller knows.
        """
        stored, partly = (functools.partial(read, layer, b, like=q) for read in (self.pieces, self.partial_pieces))
        with contextlib.ExitStack() as stack:
            if k.is_cuda and self._streams_all(layer, scoring):
                stack.enter_context(self.device(k.device).reading_ahead(self.batch(b, b + 1, past), layer))
            self.write(layer, b, past, k, v)
            if self.options.needs_importance:
                self._keep_queries(layer, b, past, q)
            return self._attend_chunks(layer, b, q, History(k, v, past, stored, partly), scoring, remaining)

    def _streams_all(self, layer: int, scoring: Scoring) -> bool:
        """Whether a prefill reads every earlier token from the host."""
        return not scoring.sliding and (
            self._runner is None or self._runner.prefill is None or self._dense(layer, scoring)
        )

    def _attend_chunks(
        self, layer: int, b: int, q: torch.Tensor, history: History, scoring: Scoring, remaining: int
    ) -> torch.Tensor:
        past = history.past
        row, runner, size, end = self.rows[b], self._runner, self.options.prefill_chunk_size, past + len(q)
        blocks = self._blocks(layer, b, end, q, is_prefill=True)
        chunks = list(zip(range(past, end, size), q.split(size), strict=True))
        if runner is None or runner.prefill is None or self._dense(layer, scoring):
            parts = [(history.attend(some, position, scoring, size), 0.0) for position, some in chunks]
        else:
            heard, parts = row.heard.get(layer, Heard()), []
            done = heard.chunks if heard.end == past else 0
            count = done + len(chunks) + -(-remaining // min(size, len(q)))
            for index, (position, some) in enumerate(chunks, done):
                context = self._context(layer, some, position, scoring, (index, count))
                parts.append(runner.attend(runner.prefill, some, history, blocks, context, scoring))
            row.heard[layer] = heard._replace(end=end, chunks=done + len(chunks))
        if not scoring.sliding:
            row.pairs = (row.pairs[0] + sum(left for _, left in parts), row.pairs[1] + len(q) * (past + end + 1) / 2)
        return parts[0][0] if len(parts) == 1 else torch.cat([out for out, _ in parts])

    def decode(
        self,
        layer: int,
        past: torch.Tensor | int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
        index: int = -1,
        mass: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Stores one token per row, and attends sparsely. A `past` of -1 means after what each row has stored.

        `mass`, float32 [batch, q_heads] on the CPU, gets the share of dense attention that was kept.
        """
        step = Step(layer, past, q, k, v, self.options.reach(layer, scoring.sliding), scoring, index, mass)
        if self.capturable:
            return self._step(step)
        pasts = self._consult(step)
        out = self._step(step)
        for b, length in enumerate(pasts):
            if (length + 1) % self.options.block_size == 0:
                self.settle()
                self._blocks(layer, b, length + 1, q, is_prefill=False)
        return out

    def _step(self, step: Step) -> torch.Tensor:
        layer, past, q, k, v, reach, scoring, index, mass = step
        if q.is_cuda:
            self.wake(layer, k)
            return self.device(q.device).decode(self.batch(0, len(q)), self.residents(q.device, len(q)), step)
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        batch = self.batch(0, len(q), int(past))
        task = self.store.native.decode(
            batch, layer, q, reach, scoring.scale, scoring.softcap, index, k, v, out, None, mass
        )
        pool.run(self.workers, task)
        return out

    def expect_step(self) -> None:
        """Announces a decode step over all rows, which a CUDA graph will run."""
        for where, device in self._devices.items():
            device.expect_step(self.residents(where))

    def _consult(self, step: Step) -> list[int]:
        """Hands a Python policy's blocks to the native step, as a preselection. Returns each row's past."""
        layer, q, runner = step.layer, step.q, self._runner
        if streams.capturing(q.device):
            raise RuntimeError(f"{self.options.policy!r} runs in Python, and cannot be captured in a CUDA graph")
        self.settle()
        pasts, given = [], int(step.past)
        for b, row in enumerate(self.rows[: len(q)]):
            stored = row.sequence.length(layer)
            pasts.append(past := stored if given < 0 else given)
            if past > stored:
                raise ValueError(f"past_len is {past}, and layer {layer} has stored only {stored} tokens")
            self._unhear(layer, b, past)
            blocks = self._blocks(layer, b, past, q, is_prefill=True)  # any that are news were not decoded
            if runner is not None and runner.decode is not None and not self._dense(layer, step.scoring):
                context = self._context(layer, q[b : b + 1], past, step.scoring)
                row.sequence.preselect(layer, choose(runner.decode, blocks, context), len(blocks))
        return pasts

    def _dense(self, layer: int, scoring: Scoring) -> bool:
        return bool(scoring.sliding) or layer < self.options.dense_layer_num

    def _context(
        self, layer: int, q: torch.Tensor, position: int, scoring: Scoring, chunk: tuple[int, int] | None = None
    ) -> PolicyContext:
        index, count = chunk or (0, 1)
        size, length = self.options.block_size, position + len(q)
        return PolicyContext(index, count, layer, q, chunk is not None, size, length, scoring.scale)

    def _blocks(self, layer: int, b: int, length: int, like: torch.Tensor, is_prefill: bool) -> list[int]:
        """For a policy: the ids of a row's full blocks, all of which it has then been told of."""
        if self._runner is None:
            return []
        row, capacity = self.rows[b], self.store.capacity if self.table is None else self.table.numel()
        blocks = self._runner.blocks(row.sequence, length, capacity, like)
        if self._runner.listens:
            stored = functools.partial(self.pieces, layer, b, like=like)
            row.heard[layer] = self._runner.announce(row.heard.get(layer, Heard()), layer, blocks, stored, is_prefill)
        return blocks

    def _unhear(self, layer: int, b: int, past: int) -> None:
        """The blocks from `past` on are about to change. A rewound row passes here before it is read again."""
        if layer in (heard := self.rows[b].heard):
            heard[layer] = heard[layer].cut(past // self.options.block_size)

    def _keep_queries(self, layer: int, b: int, past: int, q: torch.Tensor) -> None:
        """The last chunk of a prompt may be short, so its last queries can come from several."""
        end, earlier = self.rows[b].last_queries.get(layer, (0, q[:0]))
        earlier = earlier[: len(earlier) - (end - past)] if 0 <= end - past < len(earlier) else q[:0]
        latest = torch.cat([earlier.to(q), q[-importance.LAST_QUERIES :]])[-importance.LAST_QUERIES :]
        self.rows[b].last_queries[layer] = (past + len(q), latest)

    def prompt_importance(self, layer: int, b: int, scoring: Scoring) -> torch.Tensor:
        """[tokens, q_heads], from the queries that prefill kept."""
        end, q = self.rows[b].last_queries[layer]
        return importance.importance(q, lambda: (rows[0] for rows in self.pieces(layer, b, 0, end, q)), end, scoring)

    def add_importance(self, layer: int, b: int, totals: torch.Tensor) -> None:
        batch = self.batch(b, b + 1, len(totals))._replace(trusted=True)
        pool.run(self.workers, self.store.native.add_importance(batch, layer, totals.cpu()[None], 0))

    def judge(self, layer: int, b: int, totals: torch.Tensor, join_last_layer: bool = True) -> None:
        """Makes DYNAMIC anchors and preselects from a prompt's importance, replacing any earlier judgement."""
        row, size = self.rows[b], self.options.block_size
        if self.options.anchor_type == "DYNAMIC":
            row.sequence.clear_importance(layer)
            self.add_importance(layer, b, totals)
        if not self.options.preselect_block:
            return
        blocks = max(0, len(totals) // size - (self.options.local_windows_len or 0) // size)
        best = importance.preselect(totals, size, blocks, self.options.preselect_block_count)
        changed = {layer: best}
        if join_last_layer and layer == self.store.shape.layers - 1:
            others = {i: own for i, (among, own) in row.preselected.items() if among == blocks and i != layer}
            changed |= {i: importance.join(own, best) for i, own in others.items()}
        for i, chosen in changed.items():
            row.preselected[i] = (blocks, chosen)
            row.sequence.preselect(i, chosen, blocks)

    def truncate(self, lengths: Sequence[int]) -> None:
        """Rewinds each row, in all layers."""
        self.settle()
        for b, length in enumerate(lengths):
            self.rows[b].truncate(length)

    def select(self, rows: Sequence[int]) -> "Attention":
        """A copy with these rows, in this order. It shares the store, the pool and every block."""
        self.settle()
        other = copy.copy(self)
        other.rows = [self.rows[b].clone() for b in rows]
        other._devices = {where: device.twin() for where, device in self._devices.items()}
        return other

    def gpu_bytes(self) -> int:
        residents = (resident for row in self.rows for resident in row.residents.values())
        return sum(part.bytes() for part in self._devices.values()) + sum(part.bytes() for part in residents)
