"""The attention backend: stores a forward pass's keys and values, and attends. Every front end calls it."""

import contextlib
import functools
import weakref
from collections import abc
from collections.abc import Iterator

import torch

from sparse_kv.attention import importance
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.kv_cache import KVCache, RowReader
from sparse_kv.cache.sequence import Sequence, native_batch
from sparse_kv.core.options import UNLIMITED
from sparse_kv.gpu import streams
from sparse_kv.gpu.decoder import Step
from sparse_kv.gpu.device import Device
from sparse_kv.gpu.state import GpuSequenceState
from sparse_kv.ops.history import History
from sparse_kv.ops.prefill import AttentionParams, Pairs, finish
from sparse_kv.policies.runner import NotifiedBlocks

Tensor = torch.Tensor
QKV = tuple[Tensor, ...]
Length = Tensor | int


class AttentionBackend:
    """Attention over one KVCache: `plan` once a forward pass, then `forward` once a layer.

    It owns each GPU's doorbells and working memory, and no sequence. Tensors are [tokens, heads, head_dim].
    """

    def __init__(self, cache: KVCache, beside: "AttentionBackend | None" = None) -> None:
        """It shares its working memory with one that it runs `beside`, which has the same heads and selection."""
        self.cache, self.options, self._beside = cache, cache.options, beside
        self.devices: dict[torch.device, Device] = {}
        # By layer, what the model reads after attention: a hint, which must not keep the weights alive.
        self.next_weights = weakref.WeakValueDictionary[int, Tensor]()
        self.paged = False  # dense decodes on a GPU attend the blocks that their states name
        self._unwritten: list[tuple[int, Sequence, int, Tensor, Tensor]] = []  # of streamed decodes

    @property
    def capturable(self) -> bool:
        """Whether a decode step can run without Python, as it must in a CUDA graph."""
        policy = self.cache.policy
        return policy is None or not (policy.listens or policy.decode is not None)

    def short_mode(self, past: int, tokens: int) -> Mode:
        """Returns how the whole rest of a prompt attends. It is dense unless it is short, and half the rows can go."""
        options = self.options
        if not (past and options.sparse and max(2, tokens) <= options.extend_tokens):
            return Mode.PREFILL
        if not (options.scans_every_step and options.topk == UNLIMITED and self.capturable):
            return Mode.DECODE
        # On real models, the rows that neighbouring tokens want between them grow with the root of their number.
        reach = options.attend_range(past + 1, extend=True)
        wanted = max(2, 1 + 0.7 * tokens**0.5) * reach.tokens
        return Mode.EXTEND if 0 < wanted <= (reach.window_begin - reach.sink_end) / 2 else Mode.PREFILL

    def plan(self, batch: ForwardBatch) -> None:
        """Does what a pass needs before its first layer. A CUDA graph's replay needs nothing else from Python."""
        self._unwritten = []
        for entry in batch.entries:
            sequence = entry.sequence
            # Nothing marks a prompt's last chunk, so importance is computed when decoding starts.
            if entry.mode is Mode.DECODE and sequence.importance_stale:
                for layer in sorted(sequence.last_queries):
                    if not self.cache.params[layer].sliding:
                        importance.compute_importance(self.cache, sequence, layer)
                        sequence.native.clear_importance(layer)
            sequence.importance_stale = entry.mode is Mode.PREFILL
            if entry.mode is not Mode.PREFILL:
                self.preload(sequence)
            elif self._frees_hot_rows(entry):  # a hybrid's first attention layer would be too late
                for where, state in sequence.gpu.items():
                    self.device(where).begin_prefill()
                    state.free_hot_rows()
        for where, device in self.devices.items() if batch.slots else ():
            sequences, first = [entry.sequence for entry in batch.entries], batch.entries[0]
            for sequence in sequences:
                for layer in [layer for layer in sequence.gpu_pending if layer in device.dtypes]:
                    self.restore_gpu_state(sequence, layer, where, device.dtypes[layer])
            device.plan_replay(self._gpu_states(sequences, where), first.query_len)

    def forward(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        params: AttentionParams,
        batch: ForwardBatch,
        out: Tensor | None = None,
    ) -> Tensor:
        """Stores the batch's new keys and values in a layer, and returns the attention of its queries.

        A decode step on the CPU may write to `out`, a tensor like `q`, and return it.
        """
        self.cache.params[layer] = params
        if not batch.others:
            return self.decode(layer, batch.decodes, (q, k, v), batch, out=out)
        count = len(batch.decodes)
        parts = [self.decode(layer, batch.decodes, (q[:count], k[:count], v[:count]), batch)] if count else []
        for entry, span in batch.others:
            own = q[span], k[span], v[span]
            if entry.mode is Mode.PREFILL:
                parts.append(self._prefill(layer, entry, *own))
            elif entry.mode is Mode.EXTEND:
                parts.append(self._extend(layer, entry, *own))
            elif entry.mode is Mode.STREAMED_DECODE:
                parts.append(self._streamed_decode(layer, entry, *own))
            elif self.capturable and batch.on_mass is None:
                parts.append(self.decode(layer, [entry.sequence], own, batch))
            else:
                for token in zip(*(x.split(1) for x in own), strict=True):
                    parts.append(self.decode(layer, [entry.sequence], token, batch))
        while self._unwritten and layer == self.cache.shape.layers - 1:
            self.write(*self._unwritten.pop(0))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, layer: int, sequence: Sequence, past: int, k: Tensor, v: Tensor, remaining: int = 0) -> None:
        """Stores rows at `past`, in place of any from there on. So many more are expected."""
        with self._writing(layer, sequence, past, k, v, remaining, self.options.low_memory):
            pass

    @contextlib.contextmanager
    def _writing(
        self, layer: int, sequence: Sequence, past: int, k: Tensor, v: Tensor, remaining: int, frees_hot_rows: bool
    ) -> Iterator[None]:
        """Stores rows when the block ends. A GPU does that beside the work that the block has queued."""
        self._invalidate_from(layer, sequence, past)
        if k.is_cuda:
            self.restore_gpu_state(sequence, layer, k.device, k.dtype)
            (state,) = self._gpu_states([sequence], k.device)
            device = self.device(k.device)
            device.reserve_prompt(state, layer, past + len(k) + remaining, k.dtype, frees_hot_rows)
            with device.writing(sequence.as_batch(past), state, layer, k, v):
                yield
        else:
            yield
            self.synchronize()
            self.cache.run(self.cache.store.native.write(sequence.as_batch(past), layer, k[None], v[None]))

    def _frees_hot_rows(self, entry: BatchEntry) -> bool:
        """Whether a chunk needs the memory of its sequence's hot rows."""
        return self.options.low_memory or entry.chunk > 0

    def _can_write_last(self, layer: int, entry: BatchEntry, like: Tensor) -> bool:
        """Whether a chunk may be stored after its attention. The key transform makes a write change earlier rows."""
        policy = self.cache.policy
        appends = entry.past_len == entry.sequence.native.length(layer) and not self.options.key_transform
        return like.is_cuda and appends and not (policy is not None and policy.listens)

    def synchronize(self) -> None:
        """Waits for what the GPUs have in flight, and raises what went wrong in it."""
        for device in self.devices.values():
            device.synchronize()
        self.cache.workers.sync()

    def check(self) -> None:
        """Raises the error of a GPU's step that failed after its call had returned. It waits only if there is one."""
        for device in self.devices.values():
            device.check()

    def device(self, where: torch.device) -> Device:
        if where not in self.devices:
            streams.refuse_capture(where, "the first call on a GPU")
            cache, scratch = self.cache, self._beside.device(where).scratch if self._beside else None
            self.devices[where] = Device(cache.store, cache.workers, cache.transfer(where), where, scratch)
        return self.devices[where]

    def prepare_capture(self, layer: int, sequences: abc.Sequence[Sequence], like: Tensor) -> None:
        """Allocates what a layer's decode steps over these sequences need, for a graph that the caller captures."""
        self.device(like.device).allocate(layer, self._gpu_states(sequences, like.device), like.dtype)
        for sequence in sequences:
            self.preload(sequence)

    def preload(self, sequence: Sequence) -> None:
        """Fills a sequence's share of each GPU's spare memory with its rows."""
        for where, state in sequence.gpu.items():
            if state.hot.to_preload:
                self.device(where).preload(sequence.as_batch(), state)

    def restore_gpu_state(self, sequence: Sequence, layer: int, where: torch.device, dtype: torch.dtype) -> None:
        """Puts a layer's pending snapshot on the GPU, whose place and dtype only a call shows."""
        if layer in sequence.gpu_pending and not streams.capturing(where):
            (state,), like = self._gpu_states([sequence], where), torch.empty(0, dtype=dtype, device=where)
            stored = functools.partial(RowReader(self.cache, sequence).pieces, layer, like=like)
            sequence.gpu_pending[layer].install(state, layer, dtype, stored)
            del sequence.gpu_pending[layer]

    def catch_up(self, sequence: Sequence, like: Tensor) -> None:
        """Brings a sequence's GPU state to its length, from the host's rows, as a decode step needs it to be."""
        for layer in range(self.cache.shape.layers):
            self._catch_up_layer(sequence, layer, like)

    def _catch_up_layer(self, sequence: Sequence, layer: int, like: Tensor) -> None:
        (state,) = self._gpu_states([sequence], like.device)
        self.restore_gpu_state(sequence, layer, like.device, like.dtype)
        if state.lengths[layer] < sequence.length:
            stored = functools.partial(RowReader(self.cache, sequence).pieces, layer, like=like)
            state.catch_up(layer, sequence.length, like.dtype, stored)

    def _gpu_states(self, sequences: abc.Sequence[Sequence], where: torch.device) -> list[GpuSequenceState]:
        for sequence in sequences:
            if where not in sequence.gpu:
                sequence.gpu[where] = self.device(where).new_state()
        return [sequence.gpu[where] for sequence in sequences]

    def _history(self, layer: int, entry: BatchEntry, reader: RowReader, k: Tensor, v: Tensor) -> History:
        stored, partly = (functools.partial(read, layer, like=k) for read in (reader.pieces, reader.partial_pieces))
        return History(k, v, entry.past_len, stored, partly)

    def _prefill(self, layer: int, entry: BatchEntry, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Stores a chunk, and returns its causal attention over all tokens so far."""
        sequence, past, end = entry.sequence, entry.past_len, entry.past_len + len(q)
        params, policy = self.cache.params[layer], self.cache.policy
        size = len(q) if entry.chunk else self.options.prefill_chunk_size
        if policy is not None and (policy.prefill is None or entry.dense or self._is_dense(layer)):
            policy = None
        reader = entry.reader or RowReader(self.cache, sequence)
        if k.is_cuda:
            self.device(k.device).begin_prefill()
        with contextlib.ExitStack() as stack:
            every_row = (policy is None or policy.reads_every_row) and not params.sliding
            stack.enter_context(reader.prefilling(layer, past, k, dense=every_row))
            writing = self._writing(layer, sequence, past, k, v, entry.remaining, self._frees_hot_rows(entry))
            if self._can_write_last(layer, entry, k):
                stack.enter_context(writing)
            else:
                with writing:
                    pass
            if self.options.needs_importance:
                importance.keep_queries(sequence, layer, past, q)
            history, blocks = self._history(layer, entry, reader, k, v), self._notify(layer, sequence, end, q, True)
            chunks = list(zip(range(past, end, size), q.split(size), strict=True))
            parts: list[tuple[Tensor, Pairs]]
            if policy is None:
                parts = [
                    (history.attend(some, position, params, entry.chunk or size), 0.0) for position, some in chunks
                ]
            else:
                notified = sequence.notified.get(layer, NotifiedBlocks())
                done = notified.chunks if notified.end == past else 0
                count = done + len(chunks) + -(-entry.remaining // min(size, len(q)))
                parts = [
                    policy.attend(history, blocks, policy.context(layer, some, at, params, (index, count)), params)
                    for index, (at, some) in enumerate(chunks, done)
                ]
                sequence.notified[layer] = notified._replace(end=end, chunks=done + len(chunks))
        if not params.sliding:
            sequence.count_pairs(past, end, sum(left for _, left in parts))
        return parts[0][0] if len(parts) == 1 else torch.cat([out for out, _ in parts])

    def _extend(self, layer: int, entry: BatchEntry, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Reads a prompt's tokens by decode steps. A GPU has a sliding layer's latest rows at hand only for those."""
        sliding = self.cache.params[layer].sliding
        if self._is_dense(layer) and not (sliding and q.is_cuda):
            return self._prefill(layer, entry, q, k, v)
        if q.is_cuda:
            self._catch_up_layer(entry.sequence, layer, k)
        past, reach = entry.past_len, self.options.attend_range(entry.past_len + 1, extend=True)
        out = self.decode(layer, [entry.sequence], (q, k, v), ForwardBatch(()), past, extend_at=past + 1)
        if not sliding:
            left_out = max(0, reach.window_begin - reach.sink_end - reach.tokens)
            entry.sequence.count_pairs(past, past + len(q), len(q) * left_out)
        return out

    def _streamed_decode(self, layer: int, entry: BatchEntry, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attends every row. A write waits for the GPU, so it is put off to the last layer, and the bus stays busy."""
        self._unwritten.append((layer, entry.sequence, entry.past_len, k.clone(), v.clone()))
        history = self._history(layer, entry, entry.reader or RowReader(self.cache, entry.sequence), k, v)
        return history.attend(q, entry.past_len, self.cache.params[layer], len(q))

    def decode(
        self,
        layer: int,
        sequences: list[Sequence],
        qkv: QKV,
        batch: ForwardBatch,
        past: Length = -1,
        index: int = -1,
        out: Tensor | None = None,
        extend_at: int | None = None,
    ) -> Tensor:
        """Stores one token of each sequence, or several of the only one. Each selects and attends as it would alone.

        Each sequence counts its `past` length and the token's `index`, unless they are given. A graph reads a tensor.
        """
        params, (q, k, v) = self.cache.params[layer], qkv
        selection, rows = self.options.selection(layer, params.sliding, extend_at), native_batch(sequences)
        mass = None if batch.on_mass is None else torch.empty(q.shape[:2], dtype=torch.float32, device="cpu")
        pasts = [] if self.capturable else self._consult_policy(layer, sequences, past, q)
        if q.is_cuda:
            for sequence in sequences:
                self.restore_gpu_state(sequence, layer, q.device, k.dtype)
            out = self.device(q.device).decode(
                rows._replace(sequences=batch.slots) if batch.slots else rows,
                self._gpu_states(sequences, q.device),
                Step(layer, past, q, k, v, selection, params, index, mass, self.next_weights.get(layer), self.paged),
                announced=bool(batch.slots),
            )
        else:
            step = (rows._replace(lengths=int(past)), layer, q, selection, params.scale, params.softcap, index, k, v)
            out = torch.empty(q.shape, dtype=q.dtype, device=q.device) if out is None else out
            lse = None if params.sinks is None else q.new_empty(q.shape[:2], dtype=torch.float32)
            self.cache.run(self.cache.store.native.decode(*step, out, lse, mass))
            out = out if lse is None else finish((out, lse), params).to(q.dtype)
        for sequence, length in zip(sequences, pasts, strict=False):
            if (length + 1) % self.options.block_size == 0:
                self.synchronize()
                self._notify(layer, sequence, length + 1, q, is_prefill=False)
        if batch.on_mass is not None and mass is not None:
            batch.on_mass(layer, mass)
        return out

    def _consult_policy(self, layer: int, sequences: list[Sequence], given: Length, q: Tensor) -> list[int]:
        """Hands a Python policy's blocks to the native step, as a preselection. Returns each sequence's past length."""
        if streams.capturing(q.device):
            raise RuntimeError(f"{self.options.policy!r} runs in Python, and cannot be captured in a CUDA graph")
        self.synchronize()
        pasts, policy, given = [], self.cache.policy, int(given)
        for b, sequence in enumerate(sequences):
            stored = sequence.native.length(layer)
            pasts.append(past := stored if given < 0 else given)
            if past > stored:
                raise ValueError(f"past_len is {past}, and layer {layer} has stored only {stored} tokens")
            self._invalidate_from(layer, sequence, past)
            blocks = self._notify(layer, sequence, past, q, is_prefill=True)  # any that are news were not decoded
            if policy is not None and policy.decode is not None and not self._is_dense(layer):
                context = policy.context(layer, q[b : b + 1], past, self.cache.params[layer])
                sequence.native.preselect(layer, policy.choose(blocks, context), len(blocks))
        return pasts

    def _is_dense(self, layer: int) -> bool:
        return bool(self.cache.params[layer].sliding) or layer < self.options.dense_layer_num

    def _notify(self, layer: int, sequence: Sequence, length: int, like: Tensor, is_prefill: bool) -> list[int]:
        """Tells the policy of a sequence's new full blocks, and returns the ids of all its full blocks."""
        if (policy := self.cache.policy) is None:
            return []
        blocks = policy.blocks(sequence.native, length, like)
        if policy.listens:
            stored = functools.partial(RowReader(self.cache, sequence).pieces, layer, like=like)
            known = sequence.notified.get(layer, NotifiedBlocks())
            sequence.notified[layer] = policy.notify(known, layer, blocks, stored, is_prefill)
        return blocks

    def _invalidate_from(self, layer: int, sequence: Sequence, past: int) -> None:
        """Forgets that the policy knows the blocks from `past` on, which are about to change."""
        if known := sequence.notified.get(layer):
            sequence.notified[layer] = known._replace(blocks=known.blocks[: past // self.options.block_size])
