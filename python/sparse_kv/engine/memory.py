"""How many sequences and blocks fit."""

from typing import NamedTuple

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.options import Options
from sparse_kv.core.store import Store
from sparse_kv.engine.config import COMPUTED, Config
from sparse_kv.engine.model import Model
from sparse_kv.gpu.resident import Resident
from sparse_kv.gpu.transfer import PIECE_TOKENS

# Of the memory that is free once the model has loaded. Pages are taken only as blocks are written.
HOST_SHARE = 0.8
# Blocks for this many full batches are the most that is computed. The rest would hold only old prefixes.
HOST_BATCHES = 4
# A batch is padded by under a quarter to the size of a graph.
PADDING = 1.25


class Room(NamedTuple):
    sequences: int
    host_blocks: int
    device_blocks: int


def room(config: Config, model: Model, options: Options, local_ranks: int) -> Room:
    """Without offload, there are no more blocks than the GPU holds."""
    store = Store(model.shape, options, 1)
    size, offload = options.block_size, config.enable_cpu_offload
    batch = config.max_num_seqs * -(-config.max_model_len // size)
    host = asked = max(config.num_kvcache_blocks, config.num_cpu_kvcache_blocks)
    kept = max(config.num_gpu_blocks, config.num_gpu_kvcache_blocks)
    sketch = size // cpu.TILE * model.shape.kv_heads * cpu.sketch_bytes(store.layout) * options.sparse
    block_bytes = (cpu.block_bytes(store.layout) + sketch) * len(model.layers)
    if host == COMPUTED:
        free = int(HOST_SHARE * cpu.available_memory() / local_ranks)
        host = min(free // block_bytes, HOST_BATCHES * batch, 2**29 // size)
        if not host:
            raise MemoryError(f"a block needs {block_bytes >> 20} MiB of host memory; lower kvcache_block_size")
    sequences, on_gpu = config.max_num_seqs, model.device.type == "cuda"
    if on_gpu:
        sequences, fit = _gpu_room(config, model, store)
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
    return Room(sequences, host, min(host, max(0, kept)) if offload or on_gpu else 0)


def _gpu_room(config: Config, model: Model, store: Store) -> tuple[int, int]:
    """Running sequences get up to half of what is left, for their windows and sketches, and blocks the rest."""
    resident = Resident(store, model.device)
    resident.reserve(model.layers[0], config.max_model_len, model.dtype)
    per_sequence = int(PADDING * resident.bytes() * len(model.layers))
    del resident
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(model.device)
    left = int(config.gpu_memory_utilization * total) - (total - free) - _working_bytes(config, model)
    if left < per_sequence:
        raise MemoryError(
            f"gpu_memory_utilization is {config.gpu_memory_utilization}, and one sequence needs "
            f"{(per_sequence - left) >> 20} MiB more; raise it, or lower max_num_batched_tokens or max_model_len"
        )
    sequences = max(1, min(config.max_num_seqs, left // 2 // per_sequence))
    per_block = _row_bytes(model) * store.options.block_size * len(model.layers)
    return sequences, (left - sequences * per_sequence) // per_block


def _row_bytes(model: Model) -> int:
    return 2 * model.shape.kv_heads * model.shape.head_dim * model.dtype.itemsize


def _working_bytes(config: Config, model: Model) -> int:
    """An estimate: a step's activations and logits, the ring, and the pieces that come out of it."""
    text, item = config.text_config, model.dtype.itemsize
    widest = getattr(text, "intermediate_size", None)
    widest = widest if isinstance(widest, int) else 4 * text.hidden_size
    per_token = (4 * widest + 8 * text.hidden_size) * item + 16 * model.shape.q_heads * model.shape.head_dim
    tokens = min(config.max_num_batched_tokens, config.max_num_seqs * config.max_model_len)
    pieces = (config.num_kv_buffers + 4) * min(PIECE_TOKENS, config.max_model_len) * _row_bytes(model)
    return tokens * per_token + 8 * config.max_num_seqs * text.vocab_size * item + pieces
