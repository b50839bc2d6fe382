"""One rank's model and sequences, which carry out the scheduler's commands."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections import abc
from typing import Any, NamedTuple

import torch

from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core import memory, pool
from sparse_kv.core.store import BlockStore
from sparse_kv.engine import commands
from sparse_kv.engine.commands import Command, ScheduledChunk
from sparse_kv.engine.cost import DenseWaits
from sparse_kv.engine.drafter import HEAD_DRAFT, draft_lengths
from sparse_kv.engine.head_choice import choose_head, with_layer
from sparse_kv.engine.memory_plan import MemoryPlan, plan_memory
from sparse_kv.engine.memory_profile import profile_memory, sequence_bytes
from sparse_kv.engine.model import Model
from sparse_kv.engine.sampler import FAILED, Sample, sample
from sparse_kv.engine.speculator import Speculator
from sparse_kv.engine.warm_up import warm_up
from sparse_kv.models.build import build_model, choose_runner
from sparse_kv.models.flat_state import FlatState
from sparse_kv.models.graphs import GraphRunner
from sparse_kv.models.packing import shrink_head
from sparse_kv.models.runner import StepResult

logger = logging.getLogger("sparse_kv")

# A dense decode of fewer tokens stays in the batch's one step, where the CPU attends what the GPU's window lacks.
# Reading blocks on the GPU takes dozens of calls from Python for each sequence and layer.
STREAMS_FROM = 8192


def padded_size(count: int) -> int:
    """Rounds a batch size up: all to 8, then four for each doubling. The GPU keeps buffers for each size it has run."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


class WorkerInfo(NamedTuple):
    """What the engine may read of a worker. It changes one only by commands."""

    weights: Any  # this rank's share of the transformers model
    cache: KVCache
    plan: MemoryPlan
    vocab_size: int
    gpu_state_bytes: abc.Callable[[int], int]  # of a sequence this long
    stored_tokens: abc.Callable[[int], int]  # of the sequence with this id, as a mean over the layers
    waits: DenseWaits
    has_head: bool  # an MTP head, to draft with


class Worker:
    """Loads a rank's share of the model, holds its sequences by id, and runs steps on them."""

    def __init__(self, model: Model, device: torch.device, local_ranks: int = 1) -> None:
        own, on_gpu = model.options, device.type == "cuda"
        eager = own.enforce_eager or own.tensor_parallel_size > 1
        if own.draft == "mtp":
            model.uses_mtp()  # which refuses a model without a head before the weights load
        self.model, found = build_model(
            model.name,
            model.config,
            device,
            model.dtype,
            eager=eager,
            quantization=own.quantize,
            long_rope=model.long_rope,
            dummy=own.load_format == "dummy",
            ranks=own.tensor_parallel_size,
        )
        self.device, self.spec, self._state_dtypes = device, found.spec, found.state_dtypes
        short = max(padded_size(own.max_num_seqs), max(own.draft_tokens, HEAD_DRAFT) + 1)  # the most tokens of a graph

        def plan_for(head: bool) -> MemoryPlan:
            profile = profile_memory(model, self.model, with_layer(found) if head else found, local_ranks, 1 + head)
            return plan_memory(own, profile)

        head, plan = choose_head(model, self.model, short, plan_for)
        shape = (with_layer(found) if head else found).spec.shape
        self.plan = plan = plan if own.tensor_parallel_size == 1 else _least_of_ranks(plan, device)
        _report_savings(model, plan)
        if plan.int4_head:
            shrink_head(self.model)
        sizes: dict[str, Any] = {"max_seq_len": plan.max_model_len, "gpu_cache_gb": plan.gpu_spare_bytes / 1e9}
        sizes |= {"small_pieces": plan.small_pieces, "low_memory": plan.low_memory}
        options = dataclasses.replace(model.cache_options(self.model.dtype), **sizes)
        # Sequences of padding take a block each. The disk tier loads into a fork, which copies the last block.
        spare = (padded_size(plan.sequences) // 4 if on_gpu else 0) + (own.cache_dir is not None)
        store = BlockStore(self.spec.shape, options, plan.host_blocks + spare)
        workers = pool.new_pool("threads", own.threads, beside_gpu=on_gpu)
        self.cache = KVCache(store, workers, self.spec.cache_indices)
        self.cache.params, self.backend = found.params, AttentionBackend(self.cache)
        sizing = BlockStore(shape, options, 1)  # the scheduler must not keep the real one alive
        state_bytes = functools.partial(sequence_bytes, sizing, self.model.dtype, found.state_bytes)
        self.speculator = head and Speculator(*head, self.model, self.backend, short, plan.step_tokens, eager=eager)
        gpu_bytes = state_bytes if on_gpu else lambda _: 0
        self.sequences: dict[int, Sequence] = {}
        stored = functools.partial(_stored_tokens, self.sequences)
        self._waits, self._reads_long = DenseWaits(own, plan, self.model, self.cache), False
        self.info = WorkerInfo(
            self.model, self.cache, plan, found.vocab_size, gpu_bytes, stored, self._waits, bool(head)
        )
        self._on_mass: abc.Callable[[int, torch.Tensor], None] | None = None
        self._padding: list[Sequence] = []
        self._unprepared: set[int] = set()  # sequences that have been forked or rewound since their last step
        self._drafted = dict[int, dict[int, FlatState]]()  # the latest step's, by sequence and length
        self._runner = choose_runner(self.model, self.spec, self.backend, device, eager=eager)
        self._pads = on_gpu and self.backend.capturable
        self._like = torch.empty(0, dtype=self.model.dtype, device=device)
        if on_gpu:
            self.cache.transfer(device).resize(own.num_kv_buffers, own.num_transfer_streams)
        # The CPU attends quantized rows sooner than the bus could carry them.
        self._streams_from = STREAMS_FROM if self._pads and not (options.sparse or options.quantized) else None
        self._held = contextlib.ExitStack()
        self._free_cpus = pool.FreeCpus() if not on_gpu and own.threads is None and local_ranks == 1 else None

    def start(self, model: Model) -> None:
        """Holds the process to the plan, and captures the graphs that a first answer would wait for."""
        if self.device.type == "cuda" and model.options.owns_process:
            self._held.enter_context(memory.gpu_limit(self.device, self.plan.gpu_limit))
        if isinstance(self._runner, GraphRunner) and self.plan.draft_tokens:
            with torch.cuda.device(self.device):
                warm_up(self._runner, draft_lengths(self.plan.draft_tokens))

    def close(self) -> None:
        self.sequences.clear()
        self.speculator = None
        self.cache.reset_policy()
        self._held.close()

    @torch.no_grad()
    def apply(self, command: Command) -> Any:
        """Carries out a command. Only Load takes blocks, since others may come before those are freed."""
        answer = self._apply(command)
        if self.speculator is not None:
            self.speculator.apply(command, self.sequences)
        return answer

    def _apply(self, command: Command) -> Any:
        sequences = self.sequences
        match command:
            case commands.Draft(key, token_id, count) if self.speculator is not None:
                with self._placed(()):
                    return self.speculator.draft(key, sequences[key].length, token_id, count)
            case commands.Reject(key, length):
                state = self._drafted.pop(key, {}).get(length)
                self.backend.synchronize()
                sequences[key].truncate(length, state or {})
                if state:  # the copy takes the memory of the state that has just gone
                    sequences[key].recurrent = state.clone()
            case commands.Fork(key, None, _):
                sequences[key] = Sequence(self.cache.store)
                self._unprepared.add(key)
            case commands.Fork(key, int(source), length):
                sequences[key] = fork = sequences[source].fork(gpu=False)
                fork.truncate(length)
                fork.reset_usage()
                self._unprepared.add(key)
            case commands.Retire(key, rows):
                kept = sequences[key].checkpoints.get(sequences[key].length)
                if kept is None or (rows and kept.rows is None):
                    sequences[key].save_checkpoint(rows=rows)
                sequences[key].move_to_host()
            case commands.Trim(key, length, freed):
                if not length:  # a graph's slots may go on holding the sequence, so it is emptied
                    self._unprepared.discard(key)
                    sequences[key].gpu.clear()
                    sequences.pop(key).truncate(0)
                elif length < sequences[key].length or freed:
                    sequences[key].truncate(length)
            case commands.DropCheckpoint(key, length):
                sequences[key].checkpoints.pop(length, None)
            case commands.MoveGpuState(source, target, length):
                heir = Sequence(self.cache.store) if target is None else sequences[target]
                heir.take_gpu_state(sequences[source], length)
            case commands.Load(key, read, is_whole):
                if (loaded := read(old := sequences[key])) not in (None, old):
                    loaded.take_gpu_state(old, old.length)
                    sequences[key] = loaded
                if is_whole:
                    self.prepare_for_decoding(sequences[key])
                return loaded is not None
            case commands.Save(key, write):
                write(sequences[key])
            case commands.GetUsage(key):
                return sequences[key].usage()
            case commands.MeasureAttention(on_mass):
                self._on_mass = on_mass
            case commands.ReleasePages():
                self.backend.synchronize()
                self.cache.release_pages()
            case commands.ResetGraphs():
                self._runner.reset()
        return None

    @torch.no_grad()
    def execute(self, chunks: abc.Sequence[ScheduledChunk]) -> dict[int, list[Sample]]:
        """Runs a step, and returns each request's samples. A step that fails leaves every sequence as it was."""
        chunks = sorted(chunks, key=lambda x: (self._mode(x) is not Mode.DECODE, len(x.token_ids) > 1, not x.is_decode))
        sampling, self._drafted = [metadata for chunk in chunks for metadata in chunk.sampling], {}
        try:
            with self._placed(chunks):
                self._make_room(chunks[0].chunk > 0)
                for chunk in chunks:
                    self.sequences[chunk.sequence_id].forget_previous()
                    self._prepare(chunk)
                result, ends = self._forward(chunks)
                result.commit()
                if self.speculator is not None:  # before the wait for the GPU
                    self.speculator.observe(chunks, ends, sum(entry.query_len for entry in result.batch.entries))
                samples = sample(result.logits, sampling) if sampling else []
                # Sampling has waited for the decodes, and one that failed has given NaN. All else may be in flight.
                if any(self._mode(x) is not Mode.DECODE for x in chunks) or any(x.token_id == FAILED for x in samples):
                    self.backend.synchronize()
                for chunk in chunks:
                    if not chunk.is_decode and chunk.end >= chunk.num_prompt_tokens:
                        self._make_room(False)
                        self.prepare_for_decoding(self.sequences[chunk.sequence_id])
                    if chunk.end in chunk.checkpoints:
                        self.sequences[chunk.sequence_id].save_checkpoint(rows=False)
                if self.speculator is not None:
                    self.speculator.store(chunks)
        except BaseException:
            with contextlib.suppress(Exception):
                self.backend.synchronize()
            for chunk in chunks:
                self.sequences[chunk.sequence_id].truncate(chunk.past)
                self._unprepared.add(chunk.sequence_id)
            raise
        for index, states in result.drafted.items():  # any padding comes before the drafts
            chunk = chunks[index - len(result.batch.entries)]
            self._drafted[chunk.sequence_id] = dict(enumerate(states, chunk.past + 1))
        rest = iter(samples)
        return {x.request_id: list(itertools.islice(rest, len(x.sampling))) for x in chunks if x.sampling}

    def prepare_for_decoding(self, sequence: Sequence) -> None:
        """Does what a sequence's first question would otherwise wait for, once its prompt has been read or loaded."""
        options = self.cache.options
        if self.device.type == "cuda":
            self.backend.preload(sequence)
        elif options.scans_all and options.attend_range(sequence.length + 1).tokens:
            self.cache.run(self.cache.store.native.summarize(sequence.as_batch()))

    def _placed(self, chunks: abc.Sequence[ScheduledChunk]) -> contextlib.AbstractContextManager[Any]:
        """Puts a step on the model's GPU, or decodes on the CPUs that are free."""
        if self._free_cpus is not None and all(chunk.is_decode for chunk in chunks):
            return self._free_cpus.only()
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def _prepare(self, chunk: ScheduledChunk) -> None:
        """Readies a sequence that has been forked, loaded or rewound for its next step."""
        if chunk.sequence_id not in self._unprepared:
            return
        sequence, dtypes = self.sequences[chunk.sequence_id], self._state_dtypes
        sequence.restore_rows(self.cache.params)
        sequence.recurrent = {name: x.to(self.device, dtypes.get(name)) for name, x in sequence.recurrent.items()}
        if self.device.type == "cuda" and self._mode(chunk) is not Mode.PREFILL:
            self.backend.catch_up(sequence, self._like)
        self._unprepared.remove(chunk.sequence_id)

    def _make_room(self, is_long: bool) -> None:
        """Gives a long step the memory of all hot rows, and afterwards frees its own, which they would be cut from."""
        if is_long and not self._reads_long:
            self.backend.synchronize()
            for state in (state for sequence in self.sequences.values() for state in sequence.gpu.values()):
                state.free_hot_rows()
        if is_long != self._reads_long and self.device.type == "cuda":
            torch.cuda.empty_cache()
        self._reads_long = is_long

    def _mode(self, chunk: ScheduledChunk) -> Mode:
        if not chunk.is_decode:
            sparse = chunk.is_whole and self._waits.for_question(chunk.past, len(chunk.token_ids))
            return self.backend.short_mode(chunk.past, len(chunk.token_ids)) if sparse else Mode.PREFILL
        return Mode.DECODE if self._streams_from is None or chunk.past < self._streams_from else Mode.STREAMED_DECODE

    def _forward(self, chunks: list[ScheduledChunk]) -> tuple[StepResult, list[int]]:
        """Runs the model, for the logits that the chunks sample from. Also returns where each ends in the batch."""
        entries = [self._entry(chunk) for chunk in chunks]
        count = sum(entry.mode is Mode.DECODE and entry.query_len == 1 for entry in entries)
        padding = self._padding_entries(padded_size(count) - count if self._pads else 0)
        batch = ForwardBatch((*entries[:count], *padding, *entries[count:]), self._on_mass)
        ids = [token for chunk in chunks for token in chunk.token_ids]
        token_ids = torch.tensor([*ids[:count], *[0] * len(padding), *ids[count:]], device="cpu")
        ends = list(itertools.accumulate(entry.query_len for entry in batch.entries))
        del ends[count : count + len(padding)]
        wanted = [at for chunk, end in zip(chunks, ends, strict=True) for at in range(end - len(chunk.sampling), end)]
        with self._running(chunks, entries, batch):
            return self._runner.run(batch, token_ids, wanted or [0]), ends

    def _running(
        self, chunks: list[ScheduledChunk], entries: list[BatchEntry], batch: ForwardBatch
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds the model's pass, for a subclass."""
        return contextlib.nullcontext()

    def _entry(self, chunk: ScheduledChunk) -> BatchEntry:
        remaining, inside = max(0, chunk.num_prompt_tokens - chunk.end), (x for x in chunk.checkpoints if x < chunk.end)
        sizes = self.sequences[chunk.sequence_id], chunk.past, len(chunk.token_ids)
        dense = not (chunk.is_decode or self._waits.for_prompt(chunk.num_cached_tokens, chunk.end + remaining))
        how: dict[str, Any] = {"draft": bool(chunk.draft), "chunk": chunk.chunk, "dense": dense}
        return BatchEntry(*sizes, self._mode(chunk), remaining, tuple(inside), **how)

    def _padding_entries(self, count: int) -> list[BatchEntry]:
        self._padding += [Sequence(self.cache.store) for _ in range(count - len(self._padding))]
        for sequence in self._padding[:count]:
            sequence.truncate(0)
        return [BatchEntry(sequence, 0, 1, Mode.DECODE) for sequence in self._padding[:count]]


def _stored_tokens(sequences: abc.Mapping[int, Sequence], key: int) -> int:
    layers = sequences[key].store.shape.layers
    return sum(map(sequences[key].native.length, range(layers))) // layers


def _least_of_ranks(plan: MemoryPlan, device: torch.device) -> MemoryPlan:
    """Lowers each number to the smallest among the ranks, which all follow one schedule."""
    least = torch.tensor(dataclasses.astuple(plan), device=device)
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
    return MemoryPlan(*least.tolist())


def _report_savings(model: Model, plan: MemoryPlan) -> None:
    if plan.small_pieces:
        logger.info("GPU memory is short, so steps are slower, and have at most %d tokens.", plan.step_tokens)
    if plan.int4_head:
        logger.warning("GPU memory is short, so the output head is in 4 bits too. A lower --context keeps it in 8.")
    if plan.max_model_len < model.max_model_len:
        logger.warning(
            "max_model_len is lowered from %d to the %d tokens that fit in memory. --quantize frees the weights' "
            "memory, and --kv-type Q4_0 halves the cache.",
            *(model.max_model_len, plan.max_model_len),
        )
