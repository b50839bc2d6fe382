"""Running a ForwardBatch through a transformers model."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache

from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import ForwardBatch, Mode
from sparse_kv.cache.sequence import Checkpoint, RecurrentState
from sparse_kv.core import interrupts
from sparse_kv.core.memory import HostCopier
from sparse_kv.models.chunking import chunked
from sparse_kv.models.flat_state import FlatState
from sparse_kv.models.forward import cache_keyword
from sparse_kv.models.hook import AttentionCall, cache_layers
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.spec import ModelSpec

Attend = Callable[[AttentionCall], torch.Tensor]
Mix = Callable[[torch.Tensor, "StepCache"], torch.Tensor]  # a recurrent layer as the model has it
Fused = Callable[[torch.Tensor, RecurrentState, RecurrentState | None], torch.Tensor | None]  # models/delta_rule.py

# On a CPU, a recording holds every intermediate of its pass, and a longer step gains little.
MAX_RECORDED_TOKENS = 4
ANY_BATCH = ForwardBatch(())


class StepResult(NamedTuple):
    """The logits and recurrent states of a forward pass. Its sequences count the new tokens only at `commit`."""

    batch: ForwardBatch
    logits: torch.Tensor  # [kept tokens, vocabulary]
    states: list[RecurrentState]  # of each entry
    checkpoints: dict[tuple[int, int], dict[str, torch.Tensor]]  # by entry and length
    # By entry, the states after each of a draft's tokens but the last. The next step may overwrite them.
    drafted: Mapping[int, list[FlatState]] = {}

    def commit(self) -> None:
        for entry, state in zip(self.batch.entries, self.states, strict=True):
            entry.sequence.advance(entry.query_len, state)
        for (index, length), state in self.checkpoints.items():
            self.batch.entries[index].sequence.checkpoints[length] = Checkpoint(state)


@dataclass
class _StepTarget:
    """The hook's target in a pass whose positions are given, and whose batch is planned."""

    spec: ModelSpec
    attend: Attend
    buffers: StateBuffers
    past: int
    packed: "PackedStates | None" = None
    max_length: int = -1

    def attend_window(self, call: AttentionCall) -> torch.Tensor:
        if self.packed is None:
            return call.attend_window(self.buffers, call.packed())
        return self.packed.run(call.layer, call.packed(), lambda x, cache: call.attend_window(cache.buffers, x))

    def position(self) -> int:
        return self.past

    def expect(self, tokens: int) -> None:
        """Does nothing, since the batch is planned already."""


class StepCache(Cache):
    """The transformers Cache of one forward pass, or of the part of it that shares some state buffers."""

    def __init__(self, spec: ModelSpec, attend: Attend, buffers: StateBuffers, past: int = 0) -> None:
        """`past` is the length that it reports. It is 0 but in trials, and a model must not depend on it."""
        self.buffers, self.target = buffers, _StepTarget(spec, attend, buffers, past)
        super().__init__(layers=cache_layers(self.target, buffers))  # type: ignore[arg-type]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.target.past


class PackedStates:
    """Runs recurrent layers over sequences that lie end to end. The model's own modules know one sequence a row."""

    def __init__(self, spec: ModelSpec, batch: ForwardBatch, decodes: StepCache, attend: Attend) -> None:
        self._batch, self._decodes = batch, decodes
        self.others = [decodes] * (len(batch.buffered) - len(batch.decodes))
        self.checkpoints: dict[tuple[int, int], dict[str, torch.Tensor]] = defaultdict(dict)
        self._copiers = defaultdict[tuple[int, int], HostCopier](HostCopier)
        for entry, _ in batch.others[len(self.others) :]:
            self.others.append(StepCache(spec, attend, StateBuffers(spec)))
            self.others[-1].buffers.load([entry.sequence.recurrent])
        self.drafted = {
            index: cache.buffers.room_for(entry.query_len - 1)
            for index, (cache, (entry, _)) in enumerate(zip(self.others, batch.others, strict=True), len(batch.decodes))
            if entry.draft
        }

    def run(self, layer: int, hidden: torch.Tensor, mix: Mix, fused: Fused | None = None) -> torch.Tensor:
        """Calls a layer for the decodes together, then for each chunk, in pieces that end where a state is kept.

        Decodes and drafts go to `fused` if it takes them, so a token has the same bits in both.
        """
        count, parts = len(self._batch.decodes), []
        if count:
            tokens = hidden[0, :count, None]
            out = fused(tokens, self._decodes.buffers.layers[layer].tensors(), {}) if fused else None
            parts.append((mix(tokens, self._decodes) if out is None else out).transpose(0, 1))
        for index, (cache, (entry, span)) in enumerate(zip(self.others, self._batch.others, strict=True), count):
            if entry.draft:
                parts += self._run_draft(layer, hidden[:, span], cache, mix, fused)
                continue
            shift, last = span.start - entry.past_len, entry.past_len + entry.query_len
            starts = range(entry.past_len, last, entry.chunk or entry.query_len)
            for begin, end in itertools.pairwise(sorted({*starts, *entry.checkpoints, last})):
                parts.append(mix(hidden[:, begin + shift : end + shift], cache))
                if end in entry.checkpoints:
                    self.checkpoints[index, end] |= cache.buffers.read_layer(layer, self._copiers[index, end])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    @staticmethod
    def _run_draft(
        layer: int, hidden: torch.Tensor, cache: StepCache, mix: Mix, fused: Fused | None
    ) -> list[torch.Tensor]:
        """Returns the parts of the output, and keeps the layer's state after each token but the last."""
        own, kept = cache.buffers.layers[layer], cache.buffers.kept(layer)
        if fused and (out := fused(hidden, own.tensors(), kept)) is not None:
            return [out]
        parts = []
        for token, one in enumerate(hidden.split(1, 1)):
            parts.append(mix(one, cache))
            for name, x in own.tensors().items() if token + 1 < hidden.shape[1] else ():
                kept[name][token] = x
        return parts


def bind_call(backend: AttentionBackend, call: AttentionCall) -> Callable[..., torch.Tensor]:
    """Returns a backend's `forward` for one layer's call. It lacks only a planned batch, and any `out`."""
    q, k, v = (x.flatten(0, 1) for x in (call.q, call.k, call.v))

    def attend(batch: ForwardBatch, out: torch.Tensor | None = None) -> torch.Tensor:
        interrupts.check()
        return backend.forward(call.layer, q, k, v, call.params, batch, out)

    return attend


def replay_obstacle(
    spec: ModelSpec,
    backend: AttentionBackend,
    device: torch.device,
    batch: ForwardBatch = ANY_BATCH,
    *,
    records_past: bool = False,
) -> str | None:
    """Names what keeps a step from being replayed, as a CUDA graph or on a CPU as a recording, or returns None.

    A `batch` without entries finds only what rules out every step. `records_past` says that transformers keeps a
    hybrid model's past states, as it does for assisted decoding.
    """
    if spec.rope_reads_positions:
        return "the rotary embedding reads its positions on the host"
    if not backend.capturable:
        return "the policy runs in Python"
    if device.type == "cpu" and spec.recurrent_layers:
        return "a recording cannot hold recurrent state"
    if records_past:
        return "the recurrent state grows with each step"
    if device.type == "cpu":
        short = sum(entry.query_len for entry in batch.entries) <= MAX_RECORDED_TOKENS
        return None if short and all(x.mode is Mode.DECODE for x in batch.entries) else "it is not a short decode step"
    if batch.on_mass is not None:
        return "its attention is being measured"
    if not batch.others:
        return None
    first, alone = batch.entries[0], len(batch.entries) == 1
    if alone and first.draft and first.mode is Mode.DECODE:
        return None
    return "it is neither a batch of decodes nor one sequence's draft"


class ModelRunner:
    """Runs batches through a model eagerly. `GraphRunner` and `ReplayRunner` replay the steps that they can.

    A `packed` model takes all tokens as one row, and needs the pass `PackedRecurrence`. Any other takes only decodes.
    """

    def __init__(
        self, model: Any, spec: ModelSpec, backend: AttentionBackend, device: torch.device, *, packed: bool = True
    ) -> None:
        self.model, self.spec, self.backend, self.device, self._packed = model, spec, backend, device, packed
        self._buffers = StateBuffers(spec, flat=True)
        self.reset()

    def reset(self) -> None:
        """Drops the graphs or recordings, which hold the addresses of the weights. An eager runner has none."""

    def has_graph(self, batch: ForwardBatch) -> bool:
        """Returns whether a batch's CUDA graph has been captured, so that its step runs no Python in the model."""
        return False

    def run(self, batch: ForwardBatch, token_ids: torch.Tensor, keep: list[int] | None = None) -> StepResult:
        """Runs one pass over [tokens], on any device, and keeps the logits at these places among them, or all."""
        return self._run_eagerly(batch, token_ids, keep, self._buffers)

    def _run_eagerly(
        self, batch: ForwardBatch, token_ids: torch.Tensor, keep: list[int] | None, buffers: StateBuffers
    ) -> StepResult:
        token_ids = token_ids.to(self.device)
        self.backend.plan(batch)
        buffers.load([sequence.recurrent for sequence in batch.buffered])
        positions = torch.tensor(batch.positions(), device=token_ids.device)
        kept = 0 if keep is None else torch.tensor(keep, dtype=torch.int64, device=token_ids.device)
        with chunked(self.model, self.spec, batch.entries[-1].chunk):
            logits, packed = self.forward(batch, token_ids, positions, buffers, kept)
        if packed is None:
            return StepResult(batch, logits, buffers.read(len(batch.entries)), {})
        states = buffers.read(len(batch.decodes)) if batch.decodes else []
        states += [buffers.read(1)[0] if x.buffers is buffers else x.buffers.tensors() for x in packed.others]
        return StepResult(batch, logits, states, packed.checkpoints, packed.drafted)

    def forward(
        self,
        batch: ForwardBatch,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        buffers: StateBuffers,
        keep: torch.Tensor | int = 0,
    ) -> tuple[torch.Tensor, PackedStates | None]:
        """Calls the model on a planned batch, whose `buffered` states are in `buffers`. A CUDA graph captures it."""
        attend = functools.partial(self._attend, batch)
        cache, axis = StepCache(self.spec, attend, buffers), 0 if self._packed else 1
        if self._packed and self.spec.recurrent_layers:
            cache.target.packed = PackedStates(self.spec, batch, cache, attend)
        try:
            inputs = {"input_ids": token_ids.unsqueeze(axis), "position_ids": positions.unsqueeze(axis)}
            output = self.model(**inputs, use_cache=True, logits_to_keep=keep, **{cache_keyword(): cache})
            return output.logits.flatten(0, 1), cache.target.packed
        finally:
            cache.target.packed = None  # which refers back to the cache

    def _attend(self, batch: ForwardBatch, call: AttentionCall) -> torch.Tensor:
        return bind_call(self.backend, call)(batch).unflatten(0, call.q.shape[:2])
