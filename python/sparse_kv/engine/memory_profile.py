"""Measuring what a loaded model needs, for the memory plan. On a GPU that takes a trial step."""

import dataclasses
import functools
from typing import Any

import torch

from sparse_kv.core import memory, native
from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore
from sparse_kv.engine.memory_plan import SHORTEST_STEP, STATE_COPIES, GpuProfile, MemoryProfile
from sparse_kv.engine.model import Model
from sparse_kv.gpu.sizes import candidates, hot_bytes, sketch_tiles, state_bytes, tokens_at_once
from sparse_kv.gpu.transfer import piece_tokens
from sparse_kv.models.chunking import ChunkedFeedForward
from sparse_kv.models.forward import CHUNKS
from sparse_kv.models.graphs import MAX_GATHERED_EXPERTS_BATCH, gathered_experts
from sparse_kv.models.hook import AttentionCall
from sparse_kv.models.packing import head_saving
from sparse_kv.models.probe import ModelProfile, run_trial
from sparse_kv.ops import sampled
from sparse_kv.policies.sketch_prefill import SPANS

# Bytes for each value of a step's queries, in which prefill merges its pieces, and for each logit, in the sampler.
MERGE_BYTES, SAMPLER_BYTES = 12, 16
# The same for the further tokens of a long step, which keep only their float32 sums, and a little beside.
SUM_BYTES = 4.25


def profile_memory(model: Model, weights: Any, found: ModelProfile, local_ranks: int, caches: int) -> MemoryProfile:
    """Measures the free memory, and the needs of a loaded model whose layers lie in so many KV caches."""
    options, device = model.cache_options(weights.dtype), weights.device
    kinds = options, dataclasses.replace(options, small_pieces=True, low_memory=True)
    stores = [BlockStore(found.spec.shape, each, 1) for each in kinds]
    shape, layout = stores[0].shape, stores[0].layout
    sketch = options.block_size // cpu.TILE * shape.kv_heads * cpu.sketch_bytes(layout) * options.sparse
    gpu = _profile_gpu(model, weights, found, stores, caches) if device.type == "cuda" else None
    return MemoryProfile(
        model.max_model_len,
        model.may_shorten,
        model.options.max_num_batched_tokens or CHUNKS[device.type],
        min(cpu.available_memory() // local_ranks, (memory.address_space() or 2**63) // 2),
        (cpu.block_bytes(layout) + sketch) * shape.layers,
        found.state_bytes,
        gpu,
    )


def sequence_bytes(store: BlockStore, dtype: torch.dtype, recurrent_bytes: int, length: int) -> int:
    """Returns the GPU memory of one running sequence."""
    return state_bytes(store, dtype, length) + STATE_COPIES * recurrent_bytes


def _profile_gpu(model: Model, weights: Any, found: ModelProfile, stores: list[BlockStore], caches: int) -> GpuProfile:
    """`stores` stand for the cache without and with its savings."""
    own, device, shape, size = model.options, weights.device, found.spec.shape, stores[0].options.block_size
    row_bytes = 2 * shape.kv_heads * shape.head_dim * weights.dtype.itemsize

    @functools.cache
    def step_bytes(tokens: int, low: bool) -> int:
        tokens = min(tokens, own.max_num_seqs * model.max_model_len)
        pieces = 2 * row_bytes * min(piece_tokens(stores[low]), model.max_model_len)
        attention = pieces + MERGE_BYTES * tokens * shape.q_heads * shape.head_dim
        logits = SAMPLER_BYTES * min(tokens, own.max_num_seqs) * found.vocab_size
        return max(logits, _peak_bytes(model, weights, found, tokens, attention))

    def own_bytes(length: int, low: bool) -> int:
        return sequence_bytes(stores[low], weights.dtype, found.state_bytes, length)

    def buffer_bytes(length: int, low: bool) -> int:
        store, tiles = stores[low], sketch_tiles(stores[low], length)
        ring = own.num_kv_buffers * min(piece_tokens(store), length) * cpu.block_bytes(store.layout) // size
        sizes = tiles * store.options.scans_all, candidates(store.options, tiles * cpu.TILE)
        tokens = tokens_at_once(store.options) if own.draft_tokens or own.extend_tokens != 1 else 1
        return caches * ring + int(native.cuda().scratch(store.layout, tokens, shape.kv_heads, *sizes, 0, 0)[1])

    @functools.cache
    def graph_bytes(tokens: int) -> int:
        smaller = graph_bytes(MAX_GATHERED_EXPERTS_BATCH) if tokens > MAX_GATHERED_EXPERTS_BATCH else 0
        with gathered_experts(weights, tokens):
            return max(smaller, _peak_bytes(model, weights, found, max(1, tokens), 0))  # all graphs share one pool

    @functools.cache
    def token_bytes() -> float:
        longer, shorter = (_held_bytes(weights, found, count * SHORTEST_STEP) for count in (2, 1))
        return (longer - shorter) / SHORTEST_STEP + SUM_BYTES * shape.q_heads * shape.head_dim

    def long_step_bytes(tokens: int, low: bool) -> int:
        lists = sampled.working_bytes(shape.q_heads, SPANS["cuda"], piece_tokens(stores[low]))
        return int(tokens * token_bytes()) + lists * (own.prefill != "dense")

    _peak_bytes(model, weights, found, SHORTEST_STEP, 0)  # which loads the model's kernels, and libraries' workspaces
    free, total = torch.cuda.mem_get_info(device)
    limit = int(own.gpu_memory_utilization * total)
    free -= total - limit + memory.LATER_KERNELS
    saving = head_saving(weights) if own.quantize == "int4" else 0
    needs = step_bytes, own_bytes, buffer_bytes, graph_bytes
    return GpuProfile(
        *(limit, free, *needs, size * shape.layers * row_bytes, saving),
        lambda length, low: hot_bytes(stores[low], length),
        long_step_bytes if takes_long_steps(model, weights) else None,
    )


def takes_long_steps(model: Model, weights: Any) -> bool:
    """Whether a model can, and would gain. The pattern policies bring the earlier rows across for each chunk anyway."""
    own = model.options
    if own.max_num_batched_tokens or own.tensor_parallel_size > 1 or model.spec.rope_reads_positions:
        return False
    together = own.policy is None and own.prefill in ("dense", "sketch", "auto")
    return together and ChunkedFeedForward(weights, model.spec, SHORTEST_STEP).applies()


def _held_bytes(weights: Any, found: ModelProfile, tokens: int) -> int:
    """Runs a step, and returns the most memory that the model held while it waited for attention."""
    device, held = weights.device, list[int]()

    def attend(call: AttentionCall) -> torch.Tensor:
        held.append(torch.cuda.memory_allocated(device) - before)
        return torch.zeros_like(call.q)

    before, positions = torch.cuda.memory_allocated(device), torch.zeros(1, tokens, dtype=torch.int64, device=device)
    with torch.cuda.device(device):
        run_trial(weights, found.spec, tokens, attend=attend, position_ids=positions, logits_to_keep=1)
    return max(held)


def _peak_bytes(model: Model, weights: Any, found: ModelProfile, tokens: int, attention_bytes: int) -> int:
    """Runs a step, and returns the most memory that it took. One that does not fit counts as the whole card."""
    device = weights.device

    def attend(call: AttentionCall) -> torch.Tensor:
        _working = call.q.new_empty(attention_bytes, dtype=torch.uint8)
        return torch.zeros_like(call.q)

    positions = torch.arange(tokens, device=device)[None] % model.max_model_len
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        with torch.cuda.device(device):
            run_trial(weights, found.spec, tokens, attend=attend, position_ids=positions, logits_to_keep=1)
        peak = max(0, torch.cuda.max_memory_allocated(device) - before - found.state_bytes)  # which is a sequence's
    except torch.OutOfMemoryError:
        peak = torch.cuda.mem_get_info(device)[1]
    torch.cuda.empty_cache()
    return peak
