"""One rank's model and sequences, which carry out the scheduler's commands."""

import contextlib
import dataclasses
import itertools
from collections import abc
from collections.abc import Callable

import torch

from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core import pool
from sparse_kv.core.store import BlockStore
from sparse_kv.engine import context
from sparse_kv.engine.cache_options import options_of
from sparse_kv.engine.capacity import Capacity, plan_capacity
from sparse_kv.engine.commands import Command, DropCheckpoint, Fork, MoveGpuState, Reject, Retire, ScheduledChunk, Trim
from sparse_kv.engine.config import COMPUTED, Config
from sparse_kv.engine.drafter import draft_lengths
from sparse_kv.engine.eviction import eviction_class
from sparse_kv.engine.offload import DeviceBlocks, OffloadReader
from sparse_kv.engine.sampler import FAILED, Sample, sample
from sparse_kv.engine.savings import economize
from sparse_kv.engine.warm_up import warm_up
from sparse_kv.gpu.state import recent_rows
from sparse_kv.models.build import build_model, choose_runner
from sparse_kv.models.graphs import GraphRunner
from sparse_kv.models.runner import StepResult
from sparse_kv.models.spec import ModelSpec

# A dense decode of fewer tokens stays in the batch's one step, where the CPU attends what the GPU's window lacks.
# Reading blocks on the GPU takes dozens of calls from Python for each sequence and layer.
STREAMS_FROM = 8192
# The most decodes beside which drafts pay. More share the weights' cost already, and on a GPU would lose their graph.
MAX_DRAFTING = {"cpu": 4, "cuda": 1}


def padded_size(count: int) -> int:
    """Rounds a batch size up: all to 8, then four for each doubling. The GPU keeps buffers for each size it has run."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


class Worker:
    """Loads a rank's share of the model, holds its sequences by id, and runs steps on them."""

    def __init__(self, config: Config, device: torch.device, local_ranks: int = 1) -> None:
        spec, ranks = ModelSpec.of(config.hf_config), config.tensor_parallel_size
        self.device, self._offload = device, config.enable_cpu_offload
        # Keys are stored for good, so they cannot follow LongRoPE from one table to the other.
        self.long_rope = spec.rope_switch is not None and config.context_length > spec.rope_switch
        eager = config.enforce_eager or ranks > 1
        self.model, found = build_model(
            config.model,
            config.hf_config,
            device,
            config.torch_dtype,
            eager=eager,
            quantization=config.quantization,
            long_rope=self.long_rope,
            dummy=config.load_format == "dummy",
            ranks=ranks,
        )
        self.spec, self.vocab_size, on_gpu = found.spec, found.vocab_size, device.type == "cuda"
        options = options_of(config, self.model.dtype)
        options = economize(self.model, config, found, options, device) if ranks == 1 else options
        capacity = plan_capacity(config, found, options, device, self.model.dtype, local_ranks)
        self.capacity = capacity = capacity if ranks == 1 else _least_of_ranks(capacity, device)
        # Sequences of padding take a block each. The disk tier loads into a fork, which copies the last block.
        spare = (padded_size(capacity.sequences) // 4 if on_gpu else 0) + (config.cache_dir is not None)
        blocks = capacity.host_blocks + spare
        store = BlockStore(
            self.spec.shape,
            dataclasses.replace(
                options, max_seq_len=capacity.max_model_len, gpu_cache_gb=capacity.gpu_spare_bytes / 1e9
            ),
            blocks,
        )
        workers = pool.new_pool("num_threads", config.num_threads, beside_gpu=on_gpu)
        self.cache = KVCache(store, workers, spec.cache_indices)
        self.cache.params, self.backend = found.params, AttentionBackend(self.cache)
        self.blocks = DeviceBlocks(capacity.device_blocks, options.block_size, eviction_class(config.offload_policy)())
        self.sequences: dict[int, Sequence] = {}
        self.on_mass: Callable[[int, torch.Tensor], None] | None = None  # ForwardBatch's, which rules graphs out
        self._padding: list[Sequence] = []
        self._unprepared: set[int] = set()  # sequences that have been forked or rewound since their last step
        self._drafted: dict[
            int, dict[int, dict[str, torch.Tensor]]
        ] = {}  # the latest step's states, by sequence and length
        # A rotary table that follows the call's last position would differ under a draft.
        self.max_drafting = 0 if spec.rope_reads_positions else MAX_DRAFTING[device.type]
        self._state_dtypes = found.state_dtypes
        self._runner = choose_runner(self.model, self.spec, self.backend, device, eager=eager)
        self._pads, graphs = on_gpu and self.backend.capturable, isinstance(self._runner, GraphRunner)
        if on_gpu:
            self.cache.transfer(device).resize(config.num_kv_buffers, config.num_transfer_streams)
        # Blocks that the user has asked for are used as soon as a sequence outgrows its latest rows. With none, the
        # CPU attends quantized rows sooner than the bus could carry them.
        asked = self._offload and max(config.num_gpu_blocks, config.num_gpu_kvcache_blocks) != COMPUTED
        streams = (
            not options.sparse and self.backend.capturable and (self.blocks.count or (on_gpu and not options.quantized))
        )
        self._streams_from = (recent_rows(options) if asked else STREAMS_FROM) if streams else None
        # In a graph, the step's own kernel reads the blocks, if the GPU has room for them, and they need no padding.
        plain = not options.key_transform and self.spec.shape.head_dim % 16 == 0
        self.backend.paged = bool(streams and graphs and self.blocks.count and plain)
        self._like = torch.empty(0, dtype=self.model.dtype, device=device)
        if graphs and (config.extend_tokens > 1 or capacity.draft_tokens):
            with torch.cuda.device(device):
                warm_up(self._runner, draft_lengths(capacity.draft_tokens))

    def reset_graphs(self) -> None:
        """Drops the CUDA graphs, which hold the addresses of the weights."""
        self._runner.reset()

    @torch.no_grad()
    def apply(self, command: Command) -> None:
        """Carries out a command. None takes a block, since those that it would need may not have been freed yet."""
        sequences = self.sequences
        match command:
            case Reject(key, length):
                state = self._drafted.pop(key, {}).get(length, {})
                self.backend.synchronize()
                sequences[key].truncate(length, {name: x.clone() for name, x in state.items()})
            case Fork(key, None, _):
                sequences[key] = Sequence(self.cache.store)
                self._unprepared.add(key)
            case Fork(key, int(source), length):
                sequences[key] = fork = sequences[source].fork(gpu=False)
                fork.truncate(length)
                fork.reset_usage()
                self._unprepared.add(key)
            case Retire(key, rows):
                kept = sequences[key].checkpoints.get(sequences[key].length)
                if kept is None or (rows and kept.rows is None):
                    sequences[key].save_checkpoint(rows=rows)
                sequences[key].move_to_host()
            case Trim(key, length, freed):
                if not length:  # a graph's slots may go on holding the sequence, so it is emptied
                    self._unprepared.discard(key)
                    sequences[key].gpu.clear()
                    sequences.pop(key).truncate(0)
                elif length < sequences[key].length or freed:
                    sequences[key].truncate(length)
                self.blocks.release(freed)
            case DropCheckpoint(key, length):
                sequences[key].checkpoints.pop(length, None)
            case MoveGpuState(source, target, length):
                (Sequence(self.cache.store) if target is None else sequences[target]).take_gpu_state(
                    sequences[source], length
                )

    @torch.no_grad()
    def execute(self, chunks: abc.Sequence[ScheduledChunk]) -> dict[int, list[Sample]]:
        """Runs a step, and returns each request's samples. A step that fails leaves every sequence as it was."""
        chunks = sorted(chunks, key=lambda x: (self._mode(x) is not Mode.DECODE, len(x.token_ids) > 1, not x.is_decode))
        sampling, self._drafted = [metadata for chunk in chunks for metadata in chunk.sampling], {}
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                for chunk in chunks:
                    self.sequences[chunk.sequence_id].forget_previous()
                    self._prepare(chunk)
                result = self._forward(chunks)
                result.commit()
                samples = sample(result.logits, sampling) if sampling else []
                # Sampling has waited for the decodes, and one that failed has given NaN. All else may be in flight.
                if any(self._mode(x) is not Mode.DECODE for x in chunks) or any(x.token_id == FAILED for x in samples):
                    self.backend.synchronize()
                for chunk in chunks:
                    if not chunk.is_decode and chunk.end >= chunk.num_prompt_tokens:
                        self.prepare_for_decoding(self.sequences[chunk.sequence_id])
                    if chunk.end in chunk.checkpoints:
                        self.sequences[chunk.sequence_id].save_checkpoint(rows=False)
        except BaseException:
            with contextlib.suppress(Exception):
                self.backend.synchronize()
            for chunk in chunks:
                self.sequences[chunk.sequence_id].truncate(chunk.past)
                self._unprepared.add(chunk.sequence_id)
            raise
        finally:
            context.reset_context()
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
        elif options.scans_all and options.extend_range(sequence.length, 1).tokens:
            self.cache.run(self.cache.store.native.summarize(sequence.as_batch()))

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

    def _mode(self, chunk: ScheduledChunk) -> Mode:
        if not chunk.is_decode:
            return self.backend.short_mode(chunk.past, len(chunk.token_ids)) if chunk.is_whole else Mode.PREFILL
        if self._streams_from is None or chunk.past < self._streams_from:
            return Mode.DECODE
        return (
            Mode.DECODE
            if self.backend.paged and chunk.past // self.blocks.size <= self.blocks.count
            else Mode.STREAMED_DECODE
        )

    def _forward(self, chunks: list[ScheduledChunk]) -> StepResult:
        """Runs the model. The logits are those that the chunks sample from."""
        entries = [self._entry(chunk) for chunk in chunks]
        self.blocks.plan(name for x in entries if isinstance(x.reader, OffloadReader) for name in x.reader.names)
        for entry in entries:
            if entry.mode is Mode.DECODE and isinstance(entry.reader, OffloadReader):
                entry.reader.page_in(self._like)
        count = sum(entry.mode is Mode.DECODE and entry.query_len == 1 for entry in entries)
        padding = self._padding_entries(padded_size(count) - count if self._pads else 0)
        batch = ForwardBatch((*entries[:count], *padding, *entries[count:]), self.on_mass)
        ids = [token for chunk in chunks for token in chunk.token_ids]
        token_ids = torch.tensor([*ids[:count], *[0] * len(padding), *ids[count:]], device="cpu")
        if not self._runner.has_graph(batch):
            context.describe(self.cache, chunks, entries, self.device, self.blocks if self._offload else None)
        ends = list(itertools.accumulate(entry.query_len for entry in batch.entries))
        del ends[count : count + len(padding)]
        wanted = [at for chunk, end in zip(chunks, ends, strict=True) for at in range(end - len(chunk.sampling), end)]
        return self._runner.run(batch, token_ids, wanted or [0])

    def _entry(self, chunk: ScheduledChunk) -> BatchEntry:
        sequence, mode = self.sequences[chunk.sequence_id], self._mode(chunk)
        reads = self.backend.paged or mode not in (Mode.DECODE, Mode.EXTEND)
        reader = OffloadReader(self.cache, sequence, self.blocks, chunk) if reads else None
        remaining, inside = max(0, chunk.num_prompt_tokens - chunk.end), (x for x in chunk.checkpoints if x < chunk.end)
        return BatchEntry(
            sequence, chunk.past, len(chunk.token_ids), mode, remaining, tuple(inside), reader, bool(chunk.draft)
        )

    def _padding_entries(self, count: int) -> list[BatchEntry]:
        self._padding += [Sequence(self.cache.store) for _ in range(count - len(self._padding))]
        for sequence in self._padding[:count]:
            sequence.truncate(0)
        return [BatchEntry(sequence, 0, 1, Mode.DECODE) for sequence in self._padding[:count]]


def _least_of_ranks(capacity: Capacity, device: torch.device) -> Capacity:
    """Lowers each count to the smallest among the ranks, which all follow one schedule."""
    counts = {name: value for name, value in vars(capacity).items() if isinstance(value, int)}
    least = torch.tensor(list(counts.values()), device=device)
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
    return dataclasses.replace(capacity, **dict(zip(counts, least.tolist(), strict=True)))
