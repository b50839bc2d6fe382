"""How many sequences, blocks and checkpoints fit."""

import functools
import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from sparse_kv.core import memory
from sparse_kv.core.native import cpu
from sparse_kv.core.options import CacheOptions
from sparse_kv.core.store import BlockStore
from sparse_kv.engine.config import COMPUTED, Config
from sparse_kv.engine.drafter import draft_lengths
from sparse_kv.gpu.sizes import state_bytes, working_bytes
from sparse_kv.gpu.transfer import piece_tokens
from sparse_kv.models.probe import ModelProfile

logger = logging.getLogger("sparse_kv")

# Of the memory that is free once the model has loaded. Pages are taken only as blocks are written.
HOST_SHARE = 0.8
# Blocks for this many full batches are the most that is computed. The rest would hold only old prefixes.
HOST_BATCHES = 4
# A batch is padded by under a quarter to the size of a graph.
PADDING = 1.25
# Checkpoints may take this share of the blocks' bytes. A regular grid of them takes up to half of that.
CHECKPOINT_SHARE = 0.25
MIN_CHECKPOINTS, MIN_CHECKPOINT_INTERVAL = 16, 256
# A running sequence's recurrent state, the one before it, and the one that the model computes in.
STATE_COPIES = 3
# What hot rows leave free where a model's own kernels need working memory that we cannot estimate.
ROUGH_MARGIN = 3 << 29
# Of the GPU's memory, the most that the recurrent states of drafts take.
DRAFT_SHARE = 0.1


@dataclass(frozen=True)
class Capacity:
    """The limits within which the scheduler keeps."""

    block_size: int
    host_blocks: int
    sequences: int  # that run at once
    checkpoints: int = MIN_CHECKPOINTS
    checkpoint_interval: int = 0  # in tokens; 0 for a model that needs none to share a prefix
    max_model_len: int = 0
    draft_tokens: int = 0
    device_blocks: int = 0
    gpu_state_budget: int = 0
    gpu_spare_bytes: int = 0  # for sequences' GPU state and any more hot rows: all that blocks and working memory leave
    gpu_state_bytes: Callable[[int], int] = lambda tokens: 0  # of a sequence this long

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


def plan_capacity(
    config: Config,
    probe: ModelProfile,
    options: CacheOptions,
    device: torch.device,
    dtype: torch.dtype,
    local_ranks: int,
) -> Capacity:
    """Divides the host's and the GPU's free memory. Without offload, there are no more blocks than the GPU holds."""
    store, size, offload = BlockStore(probe.spec.shape, options, 1), options.block_size, config.enable_cpu_offload
    sketch = size // cpu.TILE * store.shape.kv_heads * cpu.sketch_bytes(store.layout) * options.sparse
    block_bytes = (cpu.block_bytes(store.layout) + sketch) * store.shape.layers
    batch = config.max_num_seqs * -(-options.max_seq_len // size)
    host = asked = max(config.num_kvcache_blocks, config.num_cpu_kvcache_blocks)
    kept = max(config.num_gpu_blocks, config.num_gpu_kvcache_blocks)
    if host == COMPUTED:
        free = HOST_SHARE * cpu.available_memory() / local_ranks / (1 + CHECKPOINT_SHARE * bool(probe.state_bytes))
        free = min(free, (memory.address_space() or 2**63) / 2)
        host = min(int(free) // block_bytes, HOST_BATCHES * batch, 2**29 // size)
        if not host:
            raise MemoryError(f"a block needs {block_bytes >> 20} MiB of host memory; lower kvcache_block_size")
    capacity = Capacity(size, host, config.max_num_seqs, max_model_len=options.max_seq_len)
    if device.type == "cuda":
        capacity, fit = _gpu_capacity(capacity, config, probe, store, device, dtype, kept if offload else COMPUTED)
        if kept > fit:
            raise MemoryError(f"num_gpu_blocks is {kept}, and {fit} fit within gpu_memory_utilization")
        if not offload and max(1, asked) > fit:
            raise MemoryError(
                f"the cache needs {max(1, asked)} blocks (num_kvcache_blocks), and {fit} fit within "
                "gpu_memory_utilization; pass enable_cpu_offload=True"
            )
        kept = min(fit, host, max(asked, batch)) if kept == COMPUTED else kept
        if not offload and not kept:
            raise ValueError("num_gpu_blocks is 0, and without enable_cpu_offload needs at least 1")
    if not offload and kept > 0:
        if asked > kept:
            raise ValueError(
                f"num_kvcache_blocks is {asked}, and without enable_cpu_offload needs at most num_gpu_blocks"
            )
        host = min(host, kept)
    interval = MIN_CHECKPOINT_INTERVAL if probe.state_bytes else 0
    while interval and probe.state_bytes > CHECKPOINT_SHARE / 2 * block_bytes * interval / size:
        interval *= 2
    # A document's checkpoint has its latest rows too, which take about as much as a block.
    checkpoints = int(CHECKPOINT_SHARE * host * block_bytes / (probe.state_bytes or block_bytes))
    length = min(capacity.max_model_len, host * size) if config.fits_max_model_len else capacity.max_model_len
    if length < options.max_seq_len:
        logger.warning(
            "max_model_len is lowered from %d to the %d tokens that fit in memory. --quantize frees the weights' "
            "memory, and --kv-type Q4_0 halves the cache.",
            options.max_seq_len,
            length,
        )
    kept, shape = min(host, max(0, kept)) if offload or device.type == "cuda" else 0, store.shape
    kept_bytes = kept * size * shape.layers * 2 * shape.kv_heads * shape.head_dim * dtype.itemsize
    return replace(
        capacity,
        host_blocks=host,
        device_blocks=kept,
        gpu_spare_bytes=0 if options.low_memory else max(0, capacity.gpu_spare_bytes - kept_bytes),
        checkpoints=max(MIN_CHECKPOINTS, checkpoints),
        checkpoint_interval=interval,
        max_model_len=length,
        draft_tokens=_draft_tokens(config, probe, options, device),
    )


def _gpu_capacity(
    capacity: Capacity,
    config: Config,
    probe: ModelProfile,
    store: BlockStore,
    device: torch.device,
    dtype: torch.dtype,
    blocks: int,
) -> tuple[Capacity, int]:
    """Gives sequences' GPU state what the `blocks` asked for leave, or up to half. Returns how many blocks fit too."""
    shape, length = store.shape, capacity.max_model_len
    per_sequence = functools.partial(_sequence_bytes, store, dtype, probe.state_bytes)
    row_bytes = 2 * shape.kv_heads * shape.head_dim * dtype.itemsize
    left = _left_bytes(config, probe, store, device, dtype)
    if config.fits_max_model_len:
        length = max(1, bisect_right(range(1, length + 1), left, key=per_sequence))
    if left < per_sequence(length):
        raise MemoryError(
            f"gpu_memory_utilization is {config.gpu_memory_utilization}, and one sequence needs "
            f"{(per_sequence(length) - left) >> 20} MiB more; raise it, or lower max_num_batched_tokens or "
            "max_model_len (--context), or quantize the weights (--quantize)"
        )
    per_block, spare = row_bytes * capacity.block_size * shape.layers, PADDING - 1
    share = left // 2 if blocks == COMPUTED else left - blocks * per_block
    share = max(per_sequence(length), min(share, int(PADDING * config.max_num_seqs * per_sequence(length))))
    sequences = max(1, min(config.max_num_seqs, int(share / PADDING / per_sequence(0))))
    budget = share - int(spare * sequences) * per_sequence(0)
    capacity = replace(capacity, sequences=sequences, max_model_len=length, gpu_state_budget=budget)
    margin = ROUGH_MARGIN if probe.state_bytes or probe.unpacked_bytes else 0
    spare_bytes = left - sequences * STATE_COPIES * probe.state_bytes - margin
    return replace(capacity, gpu_state_bytes=per_sequence, gpu_spare_bytes=spare_bytes), (left - share) // per_block


def spare_gpu_bytes(
    config: Config, probe: ModelProfile, options: CacheOptions, device: torch.device, dtype: torch.dtype
) -> int:
    """The GPU memory that one sequence of the full length would leave. It is negative if that does not fit."""
    store = BlockStore(probe.spec.shape, options, 1)
    needed = _sequence_bytes(store, dtype, probe.state_bytes, options.max_seq_len)
    return _left_bytes(config, probe, store, device, dtype) - needed


def _draft_tokens(config: Config, probe: ModelProfile, options: CacheOptions, device: torch.device) -> int:
    """The longest draft. One keeps the recurrent state after each token, and on a GPU in a graph for each length."""
    if device.type != "cuda" or not probe.state_bytes:
        return config.speculative_tokens
    room = 0 if options.low_memory else DRAFT_SHARE * config.gpu_memory_utilization * torch.cuda.mem_get_info(device)[1]
    lengths = draft_lengths(config.speculative_tokens)
    return max((most for most in lengths if _draft_bytes(most, probe) <= room), default=0)


def _draft_bytes(most: int, probe: ModelProfile) -> int:
    return sum(draft_lengths(most)) * probe.state_bytes


def _left_bytes(
    config: Config, probe: ModelProfile, store: BlockStore, device: torch.device, dtype: torch.dtype
) -> int:
    """The GPU memory for sequences and blocks."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    drafts = _draft_bytes(_draft_tokens(config, probe, store.options, device), probe)
    working = _working_bytes(config, store, dtype) + working_bytes(store, store.options.max_seq_len)
    return int(config.gpu_memory_utilization * total) - (total - free) - working - drafts - probe.unpacked_bytes


def _sequence_bytes(store: BlockStore, dtype: torch.dtype, recurrent_bytes: int, tokens: int) -> int:
    return state_bytes(store, dtype, tokens) + STATE_COPIES * recurrent_bytes


def _working_bytes(config: Config, store: BlockStore, dtype: torch.dtype) -> int:
    """Estimates a step's activations and logits, the transfer ring, and the pieces that come out of it."""
    text, item, length = config.text_config, dtype.itemsize, store.options.max_seq_len
    widest = vars(text).get("intermediate_size")  # a config refuses the attribute where layers differ in it
    widest = widest if isinstance(widest, int) else 4 * text.hidden_size
    experts = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0
    widest = max(widest, 2 * experts * text.hidden_size) if isinstance(experts, int) else widest  # a copy for each
    per_token = (3 * widest + 4 * text.hidden_size) * item + 12 * store.shape.q_heads * store.shape.head_dim
    tokens = min(config.max_num_batched_tokens, config.max_num_seqs * length)
    row_bytes = 2 * store.shape.kv_heads * store.shape.head_dim * item
    stored_row = cpu.block_bytes(store.layout) // store.options.block_size
    pieces = (config.num_kv_buffers * stored_row + 2 * row_bytes) * min(piece_tokens(store), length)
    return tokens * per_token + 8 * config.max_num_seqs * text.vocab_size * item + pieces
