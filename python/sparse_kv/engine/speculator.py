"""Drafting tokens with a model's MTP head, on the worker, where the model's hidden states are."""

import contextlib
import dataclasses
import logging
from collections import abc
from typing import Any

import torch

from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core.store import BlockStore
from sparse_kv.engine import commands
from sparse_kv.engine.commands import Command, ScheduledChunk
from sparse_kv.engine.drafter import HEAD_DRAFT
from sparse_kv.models.build import choose_runner
from sparse_kv.models.hook import AttentionCall
from sparse_kv.models.mtp import HiddenStates
from sparse_kv.models.probe import ModelProfile
from sparse_kv.models.runner import ModelRunner

logger = logging.getLogger("sparse_kv")

# While a sequence does not draft, its tokens go through the head this many at a time.
MAX_PENDING = 64


@dataclasses.dataclass
class Track:
    """What the head has of one sequence. The row of a position is made from its token and the hidden state before."""

    rows: Sequence
    begin: int  # the position of the first row. It is above 0 after loading, since no file holds the head's rows.
    tokens: list[int]  # that follow the rows, and have none yet
    hidden: torch.Tensor  # the model's states from the last row's position on, [positions, width]

    @property
    def end(self) -> int:
        return self.begin + self.rows.length

    def truncate(self, length: int) -> None:
        """Keeps so many positions. A hidden state that is no longer known counts as zeros, as before the first."""
        if self.end <= length < self.end + len(self.hidden):
            self.tokens, self.hidden = self.tokens[: length - self.end], self.hidden[: length - self.end + 1]
            return
        self.begin = self.begin if self.begin <= length <= self.end else length
        self.rows.truncate(length - self.begin)
        self.tokens, self.hidden = [], self.hidden.new_zeros(1, self.hidden.shape[1])


class _StoringRunner(ModelRunner):
    """Stores a chunk's rows and attends nothing. The keys and values of a lone layer do not depend on its attention."""

    def _attend(self, batch: ForwardBatch, call: AttentionCall) -> torch.Tensor:
        (entry,) = batch.entries
        self.backend.write(call.layer, entry.sequence, entry.past_len, call.k[0], call.v[0], entry.remaining)
        return call.q


class Speculator:
    """Keeps the head's own KV cache in step with the worker's sequences, and drafts from it.

    The head selects rows as the model does. Its failures cost only drafts.
    """

    def __init__(
        self,
        head: Any,
        found: ModelProfile,
        main: Any,
        backend: AttentionBackend,
        short: int,
        chunk: int,
        *,
        eager: bool,
    ) -> None:
        """`main` and `backend` are the model's. No CUDA graph of it has more than `short` tokens.

        The head takes a prompt a `chunk` of tokens at a time.
        """
        cache = backend.cache
        options = dataclasses.replace(cache.options, policy=None, extend_tokens=1, gpu_cache_gb=0)
        self.cache = KVCache(BlockStore(found.spec.shape, options), cache.workers)
        self.cache.params, self.backend = found.params, AttentionBackend(self.cache, backend)
        self._runner = choose_runner(head, found.spec, self.backend, main.device, eager=eager)
        self._storing = _StoringRunner(head, found.spec, self.backend, main.device)
        self._previous: HiddenStates = head.get_input_embeddings().previous
        self._main_states, self._head_states = (HiddenStates(main, short).follow(x) for x in (main, head))
        self._zeros = torch.zeros_like(self._main_states.take(1))
        self.tracks: dict[int, Track] = {}
        self._chunk, self._has_failed = chunk, False

    def apply(self, command: Command, sequences: abc.Mapping[int, Sequence]) -> None:
        """Follows a command that the worker has carried out on these sequences."""
        tracks = self.tracks
        match command:
            case commands.Fork(key, None, _):
                tracks[key] = Track(Sequence(self.cache.store), 0, [], self._zeros)
            case commands.Fork(key, int(source), length):
                tracks[key] = dataclasses.replace(tracks[source], rows=tracks[source].rows.fork(gpu=False))
                tracks[key].truncate(length)
            case commands.Trim(key, 0, _):
                tracks[key].rows.gpu.clear()
                tracks.pop(key).rows.truncate(0)
            case commands.Trim(key, _, _) | commands.Reject(key, _) | commands.Load(key, _, _):
                tracks[key].truncate(sequences[key].length)
            case commands.MoveGpuState(source, target, length):
                donor = tracks[source]
                shares = target is not None and tracks[target].begin == donor.begin
                heir = tracks[target].rows if target is not None and shares else Sequence(self.cache.store)
                heir.take_gpu_state(donor.rows, max(0, min(length - donor.begin, heir.length, donor.rows.length)))
            case commands.ReleasePages():
                self.cache.release_pages()
            case commands.ResetGraphs():
                self._runner.reset()

    def observe(self, chunks: abc.Sequence[ScheduledChunk], ends: abc.Sequence[int], tokens: int) -> None:
        """Takes the hidden states of the model's latest step, of so many `tokens`, where the chunks had these ends."""
        states = self._main_states.take(tokens)
        for chunk, end in zip(chunks, ends, strict=True):
            track = self.tracks[chunk.sequence_id]
            if track.end + len(track.hidden) - 1 != chunk.past:  # the step is being taken again
                track.truncate(chunk.past)
            track.tokens = track.tokens + chunk.token_ids[track.end + len(track.tokens) - chunk.past :]
            track.hidden = torch.cat([track.hidden, states[end - len(chunk.token_ids) : end]])

    def store(self, chunks: abc.Sequence[ScheduledChunk]) -> None:
        """Makes the rows that are due after a step that has been observed, and has succeeded."""
        for chunk in chunks:
            track = self.tracks[chunk.sequence_id]
            if (certain := len(track.tokens) - len(chunk.draft)) >= MAX_PENDING or not chunk.is_decode:
                self._store(track, certain, max(0, chunk.num_prompt_tokens - chunk.end))

    def draft(self, key: int, length: int, token_id: int, count: int) -> list[int]:
        """Returns the likeliest `count` tokens after `token_id`, which follows the `length` that the model has seen."""
        (track := self.tracks[key]).truncate(length)
        if len(track.tokens) > HEAD_DRAFT:  # a GPU keeps a graph for each number of tokens
            self._store(track, len(track.tokens))
        token_ids, hidden, drafted = torch.tensor([*track.tokens, token_id], device="cpu"), track.hidden, []
        kept = track.rows.length
        try:
            if hidden.is_cuda:
                self.backend.catch_up(track.rows, hidden)
            for _ in range(count):
                logits = self._run(self._runner, track, Mode.DECODE, token_ids, hidden, list(range(len(token_ids))))
                hidden, token_ids = self._head_states.take(len(token_ids))[-1:], logits[-1:].argmax(-1)
                drafted.append(token_ids)
            self.backend.synchronize()
        except (ValueError, MemoryError) as error:
            self._restart(track, length, error)
            return []
        except BaseException:
            self.backend.synchronize()
            track.rows.truncate(kept)
            raise
        track.rows.truncate(length + 1 - track.begin)  # the later rows were made from guesses
        track.tokens, track.hidden = [], self._zeros[:0]
        return torch.cat(drafted).tolist()

    def _store(self, track: Track, count: int, remaining: int = 0) -> None:
        """Makes the rows of a track's first `count` pending tokens."""
        length, token_ids = track.end + count, torch.tensor(track.tokens[:count], device="cpu")
        try:
            for ids, hidden in zip(token_ids.split(self._chunk), track.hidden[:count].split(self._chunk), strict=True):
                self._run(
                    self._storing, track, Mode.PREFILL, ids, hidden, [], length - track.end - len(ids) + remaining
                )
                self._head_states.take(len(ids))  # which frees them
            self.backend.synchronize()
        except (ValueError, MemoryError) as error:
            self._restart(track, length, error)
        else:
            track.tokens, track.hidden = track.tokens[count:], track.hidden[count:].clone()

    def _run(
        self,
        runner: ModelRunner,
        track: Track,
        mode: Mode,
        token_ids: torch.Tensor,
        hidden: torch.Tensor,
        keep: list[int],
        remaining: int = 0,
    ) -> torch.Tensor:
        count, several = len(token_ids), mode is Mode.DECODE and len(token_ids) > 1
        entry = BatchEntry(
            track.rows, track.rows.length, count, mode, remaining, draft=several, position_offset=track.begin
        )
        self._previous.put(hidden)
        (result := runner.run(ForwardBatch((entry,)), token_ids, keep)).commit()
        return result.logits

    def _restart(self, track: Track, length: int, error: Exception) -> None:
        level, self._has_failed = logging.DEBUG if self._has_failed else logging.WARNING, True
        logger.log(level, "The MTP head failed, and forgets this sequence's earlier tokens: %s", error)
        with contextlib.suppress(ValueError, MemoryError):
            self.backend.synchronize()
        track.rows.truncate(0)
        track.begin, track.tokens, track.hidden = length, [], self._zeros
