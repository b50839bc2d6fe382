"""Follows transformers' calls of a model, and turns each into a ForwardBatch over a SparseCache's sequences.

transformers counts padding in its lengths, and says neither when a call begins nor when it has ended. A prepared model
says more, through `generating` and `called_by`.
"""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sparse_kv.attention import sparsity_log
from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.io.identity import WeightsStamp
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import RecurrentState, Sequence
from sparse_kv.core import checks, memory
from sparse_kv.core.options import CacheOptions
from sparse_kv.core.pool import new_pool
from sparse_kv.core.store import BlockStore
from sparse_kv.gpu import streams
from sparse_kv.hf.caller import Caller, Draft, read_stack
from sparse_kv.hf.inputs import Inputs
from sparse_kv.hf.last_layer import LastLayerWatch
from sparse_kv.models.hook import AttentionCall
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.runner import replay_obstacle
from sparse_kv.models.spec import HEADS_DIFFER, VALUES_DIFFER, ModelSpec, refusal

MAX_CHECKPOINTS = 16
# Within `extend_tokens`, a call of up to this many tokens may be a draft, so it is sparse at any length.
MAX_UNANNOUNCED_DRAFT = 16
# Checkpoints go in this order, oldest first, when there are too many.
BETWEEN_CHUNKS, BETWEEN_TURNS, RETURNED_TO = range(3)


@dataclass
class _Call:
    """A call of the model that has not been counted yet."""

    position: int
    tokens: int = 0
    batch: ForwardBatch | None = None  # from its first attention layer on
    next_layer: int = 0
    untouched: bool = False  # no layer can have written to the state buffers yet
    repeated: int = 0  # tokens before `tokens` that the model was given again, though the cache has them
    drafted: int = 0  # the last of `tokens`, if each takes a decode step
    ended: bool = False  # every layer that keeps anything is known to have run
    watched: bool = False  # only the LastLayerWatch can tell whether it has ended


class Session:
    """A SparseCache's sequences, and the call that is running on them."""

    def __init__(
        self,
        spec: ModelSpec,
        options: CacheOptions,
        threads: int | None = None,
        device: torch.device | None = None,
        sparsity_path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.spec, self.options = spec, options
        self.max_length = -1 if options.max_seq_len == checks.MAX_TOKENS else options.max_seq_len
        self._threads, self._device, self._sparsity_path = threads, device, sparsity_path
        self.backend: AttentionBackend | None = None  # made for the first tensors, whose heads may be one rank's share
        self.sequences: list[Sequence] = []
        self.inputs = Inputs(spec.rope_switch)
        self.filled_by: WeightsStamp | None = None
        self.steps = 0  # decode steps since the last prompt
        self._remaining = 0  # the prompt's tokens after the running call, where the caller has said
        self.assisted = False  # the running `generate` verifies drafts
        self._prompt: torch.Tensor | None = None  # of a prepared model's running `generate`
        self._caller: Caller | None = None  # while a prepared model runs
        self._call: _Call | None = None
        self._last_tokens = 0  # of the latest call
        self._ranks: dict[int, int] = {}  # of the checkpoints, by position
        self._recorded = 0  # tokens that transformers' own record of the past covers
        self._new_buffers()

    def _new_buffers(self) -> None:
        self.buffers = StateBuffers(self.spec)
        self._watch = LastLayerWatch(self.spec, self.buffers)
        if 0 in self.buffers.layers:  # it runs before anything can refuse the call, even one that was not announced
            reference = weakref.ref(self)  # so that a dropped cache is freed at once
            self.buffers.layers[0].on_read = lambda: (session := reference()) and session._first_layer_read()  # type: ignore[assignment, func-returns-value]

    def position(self) -> int:
        """Returns the number of tokens in all finished calls, padding included."""
        if (call := self._call) is not None:
            return call.position + call.tokens * self._has_ended(call)
        return self.sequences[0].position if self.sequences else 0

    def offsets(self) -> list[int]:
        """Returns how far each sequence's next rotary position is from its length."""
        return self.inputs.offsets or [0] * len(self.sequences)

    def next_positions(self) -> list[int]:
        return [each.length + offset for each, offset in zip(self.sequences, self.offsets(), strict=True)]

    @contextlib.contextmanager
    def generating(self, prompt: torch.Tensor | None) -> Iterator[None]:
        """Announces that the calls inside come from a prepared model's `generate`, which was given this prompt."""
        self._prompt, self.assisted = prompt, False
        try:
            yield
        finally:
            self._prompt = None

    @contextlib.contextmanager
    def called_by(self, model: Any, tokens: int) -> Iterator[None]:
        """Announces a prepared model's call with so many tokens. Leaving without an error says that it has ended."""
        self.conclude()
        self._caller = Caller((model, model.base_model), self._prompt, self._draft(tokens))
        try:
            yield
            self._mark_ended()
        finally:
            self._caller = None

    def _draft(self, tokens: int) -> Draft | None:
        """Finds a prepared model's draft. It follows the whole prompt in the first call, and later one token."""
        if not self.assisted or self._prompt is None:
            return None
        length, position = self._prompt.shape[1], self.position()
        if position >= length:
            return Draft(position + 1, tokens - 1)
        return Draft(length, tokens - length) if tokens >= length else None

    def _mark_ended(self) -> None:
        if self._call is not None:
            self._call.ended = self._call.next_layer == self.spec.shape.layers

    def expect(self, tokens: int) -> None:
        """Begins a call, whose first layer need not be attention."""
        if self._call is not None and self._call.untouched:
            return  # the model makes a second mask
        self.conclude()
        if self.spec.recurrent_layers and self.repeated(tokens):  # those layers cannot skip tokens
            self._rewind(0)
        self._call = _Call(self.position(), untouched=self.spec.attention_layers[0] == 0 or 0 in self.buffers.layers)
        if not self.buffers.load([sequence.recurrent for sequence in self.sequences]):
            self._recorded = 0

    def repeated(self, tokens: int) -> int:
        """Returns how many of a call's tokens are cached already: assisted decoding starts with the whole prompt."""
        position = self.position()
        draft = (self._caller or read_stack()).draft if 0 < position < tokens else None
        return position if draft and tokens == sum(draft) and position < draft.known else 0

    def _first_layer_read(self) -> None:
        if self._call is None or self._call.next_layer == self.spec.shape.layers:
            self.expect(0)
        if self._call is not None:
            self._call.untouched = False

    def _has_ended(self, call: _Call) -> bool:
        return call.ended or (call.watched and self._watch.has_written())

    def conclude(self) -> None:
        """Counts the latest call if it reached its end, and otherwise undoes it."""
        if (call := self._call) is None:
            return
        if self._has_ended(call):
            if call.watched:
                self._watch.learn()
            self.finish(self.buffers.read(len(self.sequences)))
            return
        if call.batch is not None:
            self._rewind(call.position)
        self._call = None

    @memory.reported
    @torch.no_grad()
    def attend(self, call: AttentionCall) -> torch.Tensor:
        """Stores and attends one layer of the running call."""
        if call.layer == 0:
            self._begin(call)
        running, backend = self._call, self.backend
        if running is None or running.batch is None or backend is None or call.layer != running.next_layer:
            expected = running.next_layer if running else 0
            raise RuntimeError(f"layer {call.layer} ran when SparseCache expected layer {expected}")
        shape = backend.cache.shape
        if call.q.shape[2] != shape.q_heads or call.k.shape[2:] != (shape.kv_heads, shape.head_dim):
            raise refusal(self.spec.model_type, HEADS_DIFFER)
        self.inputs.check_window(call.params.sliding)
        skipped = running.repeated
        q, k, v = ((x[:, skipped:] if skipped else x).flatten(0, 1) for x in (call.q, call.k, call.v))
        if (kept := self.inputs.kept(q.device)) is None:
            out = backend.forward(call.layer, q, k, v, call.params, running.batch)
        else:
            out = torch.zeros_like(q)
            if len(kept):
                out[kept] = backend.forward(call.layer, q[kept], k[kept], v[kept], call.params, running.batch)
        running.next_layer += 1
        if running.next_layer == self.spec.shape.layers:
            self._after_attention(running)
        out = out.unflatten(0, (len(call.q), -1))
        return torch.nn.functional.pad(out, (0, 0, 0, 0, skipped, 0)) if skipped else out

    def _after_attention(self, call: _Call) -> None:
        """Counts a call whose last attention layer has run, unless recurrent layers follow."""
        if not self._watch.needed:
            call.ended = True
            self.conclude()
        elif self._caller is None:
            self._watch.arm(call.tokens)
            call.watched = True

    @memory.reported
    @torch.no_grad()
    def attend_window(self, call: AttentionCall) -> torch.Tensor:
        return call.attend_window(self.buffers, call.packed())

    def open(self, count: int, heads: tuple[int, int, int], on_gpu: bool) -> AttentionBackend:
        """Makes sure of a backend for these KV heads, query heads and head size, and of `count` sequences."""
        if self.backend is None:
            spec = self.spec.with_heads(*heads)
            workers = new_pool("threads_num", self._threads, beside_gpu=on_gpu)
            self.backend, self.spec = AttentionBackend(KVCache(BlockStore(spec.shape, self.options), workers)), spec
        if count != len(self.sequences):
            if self.position():
                raise ValueError(
                    f"the input has {count} sequences, and the cache holds {len(self.sequences)}; before using "
                    "num_beams or num_return_sequences on a filled cache, call its batch_repeat_interleave"
                )
            self.sequences = [Sequence(self.backend.cache.store) for _ in range(count)]
        return self.backend

    def _begin(self, call: AttentionCall) -> None:
        q, tokens = call.q, call.q.shape[1]
        if self._call is None or self._call.batch is not None:
            self.expect(tokens)
        checks.tensor("the model's queries", q, (None,) * 4, device=self._device)
        checks.device("the model's device", q.device)
        backend = self.open(len(q), (call.k.shape[2], q.shape[2], q.shape[3]), q.is_cuda)
        shape, position = backend.cache.shape, self.position()
        checks.tensor("the model's queries", q, (None, None, shape.q_heads, shape.head_dim), device=None)
        if call.v.shape != call.k.shape:
            raise refusal(self.spec.model_type, VALUES_DIFFER)
        checks.tensor("the model's values", call.v, (None, None, shape.kv_heads, shape.head_dim), device=None)
        self.inputs.clear()
        tokens -= (repeated := self.repeated(tokens))
        needs_caller = tokens > 1 or not position or self.inputs.token_ids is not None
        caller = self._caller or (read_stack() if needs_caller else Caller())
        draft = caller.draft if tokens > 1 else None
        drafted = draft.drafted if draft and position + tokens == sum(draft) else 0
        options, end = self.options, position + tokens - drafted
        if drafted >= options.extend_tokens or not options.sparse or options.needs_importance:
            drafted = 0
        if not streams.capturing(q.device):
            if not position and caller.models:
                self.filled_by = WeightsStamp(caller.models[0])
            if self.spec.takes_images and (tokens > 1 or not position):
                self.inputs.take_offsets(caller.position_offsets(), len(q))
            positions = None if call.positions is None else call.positions[..., repeated:]
            self.inputs.check_prompt(caller.prompt, end)
            self.inputs.read(call.mask, positions, tokens, position, [each.length for each in self.sequences])
            backend.cache.store.require_room(len(q) * tokens)
            self._prepare(backend, tokens, drafted)
        mode = self._mode(tokens - drafted) if self.inputs.real is None and position else Mode.PREFILL
        backend.plan(self._plan(tokens, mode, repeated, drafted))

    def begin_decode(self) -> ForwardBatch:
        """Begins a decode step that the caller runs, and then ends with `finish`."""
        assert self.backend is not None
        self.inputs.clear()
        self._prepare(self.backend, 1)
        return self._plan(1, Mode.DECODE)

    def _mode(self, tokens: int) -> Mode:
        """Returns how a call's tokens attend, apart from any announced draft, in a cache that is not empty."""
        assert self.backend is not None
        if tokens == 1 or (self.options.sparse and tokens <= min(MAX_UNANNOUNCED_DRAFT, self.options.extend_tokens)):
            return Mode.DECODE
        return self.backend.short_mode(min(sequence.length for sequence in self.sequences), tokens)

    @contextlib.contextmanager
    def followed_by(self, tokens: int) -> Iterator[None]:
        """Announces that the call inside is a chunk of a prompt that has so many more tokens."""
        self._remaining = tokens
        try:
            yield
            self._mark_ended()
        finally:
            self._remaining = 0

    def _on_mass(self) -> Callable[[int, torch.Tensor], None] | None:
        path = self._sparsity_path
        return None if path is None else functools.partial(sparsity_log.append, path, self.steps)

    def _plan(self, tokens: int, mode: Mode, repeated: int = 0, drafted: int = 0) -> ForwardBatch:
        entries, apart = [], 0 if mode is Mode.DECODE else drafted
        counts, offsets = self.inputs.counts(tokens, len(self.sequences)), self.offsets()
        for sequence, count, offset in zip(self.sequences, counts, offsets, strict=True):
            entries.append(
                BatchEntry(sequence, sequence.length, count - apart, mode, self._remaining, position_offset=offset)
            )
            entries.append(BatchEntry(sequence, sequence.length + count - apart, apart, Mode.DECODE))
        batch = ForwardBatch(tuple(entry for entry in entries if entry.query_len), self._on_mass())
        self._call = _Call(self.position(), tokens, batch, repeated=repeated, drafted=drafted)
        return batch

    def _prepare(self, backend: AttentionBackend, tokens: int, drafted: int = 0) -> None:
        """Checks that a call can run, and takes a checkpoint where a call of several tokens begins or has ended."""
        if self.inputs.real is None:
            self.options.check_length(max(sequence.length for sequence in self.sequences) + tokens)
        position, tokens = self.position(), tokens - drafted
        lossy = bool(self.spec.recurrent_layers) or self.options.quantized  # a plain rewind would lose something
        wanted = lossy and position > 0 and position not in self._ranks and max(tokens, self._last_tokens) > 1
        try:
            backend.synchronize() if wanted else backend.check()
        except Exception:
            # A GPU's step fails after its call has returned. This call says so, and rewinds to before it.
            sound = position - max(each.length - each.stored_length() for each in self.sequences)
            points = self.sequences[0].restore_points() if self.spec.recurrent_layers else [sound]
            self._rewind(max(at for at in points if at <= sound))
            raise
        if wanted:
            self.save_checkpoint(BETWEEN_CHUNKS if tokens == self._last_tokens else BETWEEN_TURNS)

    def save_checkpoint(self, rank: int) -> None:
        """Takes a checkpoint of every sequence, and drops the lowest in rank if there are too many."""
        if len(self._ranks) >= MAX_CHECKPOINTS:
            del self._ranks[dropped := min(self._ranks, key=lambda at: (self._ranks[at], at))]
            for sequence in self.sequences:
                sequence.checkpoints.pop(dropped, None)
        for sequence in self.sequences:
            sequence.save_checkpoint()
        self._ranks[self.position()] = rank

    def finish(self, states: list[RecurrentState]) -> None:
        """Counts the running call's tokens."""
        call, real = self._call, self.inputs.real
        assert call is not None and call.batch is not None
        for b, (sequence, state) in enumerate(zip(self.sequences, states, strict=True)):
            padding = [] if real is None else ((~real[b]).nonzero()[:, 0] + call.position).tolist()
            if sequence.position == call.position:  # after a Ctrl-C in here, this runs again
                sequence.advance(call.tokens - len(padding), state, padding)
        decoded = any(entry.mode is Mode.DECODE for entry in call.batch.entries)
        self.steps, self._last_tokens = self.steps + call.tokens if decoded else 0, call.tokens - call.drafted
        self._recorded = self._recorded + call.tokens if self.buffers.recording else 0
        self._call = None

    def replayable(self, device: torch.device) -> bool:
        """Returns whether the next decode step can replay a CUDA graph."""
        if device.type != "cuda" or self.backend is None:
            return False
        batch = ForwardBatch((), self._on_mass())
        return not replay_obstacle(self.spec, self.backend, device, batch, records_past=self.buffers.recording)

    def truncate(self, position: int) -> None:
        """Rewinds to a position, which for a hybrid model must be one at which its state is known."""
        self.conclude()
        points = self.sequences[0].restore_points() if self.sequences and self.spec.recurrent_layers else [position]
        if position not in points:
            raise ValueError(
                f"length is {position}, and this model's recurrent layers can rewind only to where a call of several "
                f"tokens began or ended: {', '.join(map(str, points))}"
            )
        if position < self.position():
            self._last_tokens = 0
            if position in self._ranks:
                self._ranks[position] = RETURNED_TO
        self._rewind(position)

    def crop(self, count: int) -> None:
        """Removes the latest tokens. For assisted decoding, transformers records a hybrid's states, and undoes them."""
        self.conclude()
        layers, position = self.buffers.layers.values(), self.position()
        if layers and position and count <= self._recorded and all(layer.can_crop(count) for layer in layers):
            for layer in layers:
                layer.crop(-count)
            self._recorded = 0
            self._rewind(position - count, self.buffers.read(len(self.sequences)))
        elif count:
            self.truncate(position - count)

    def _rewind(self, position: int, states: list[RecurrentState] | None = None) -> None:
        if self.backend is not None:
            self.backend.synchronize()  # which can raise, and must do so before anything has changed
        for b, sequence in enumerate(self.sequences):
            sequence.truncate(position, states[b] if states else None)
        self._call, self._ranks = None, {at: rank for at, rank in self._ranks.items() if at <= position}
        self.inputs.truncate(position)
        for sequence in self.sequences:
            sequence.restore_rows(self.backend.cache.params if self.backend else {})

    def select(self, rows: list[int]) -> None:
        """Replaces the sequences with forks of these."""
        self.conclude()
        if self.backend is not None:
            self.backend.synchronize()
        self.sequences = [self.sequences[b].fork() for b in rows]
        self.inputs.select(rows)

    def fork(self) -> "Session":
        """Returns a copy that shares the KV cache, and has a backend of its own."""
        self.conclude()
        other = copy.copy(self)
        other.inputs, other._ranks = copy.copy(self.inputs), dict(self._ranks)
        other._prompt = other._caller = None
        other.select(list(range(len(self.sequences))))
        other.backend = self.backend and AttentionBackend(self.backend.cache)
        other._new_buffers()
        return other
