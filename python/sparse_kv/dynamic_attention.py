"""DynamicScaledDotProductAttention: ktransformers' long-context operator."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import torch

from sparse_kv.attention import sparsity_log
from sparse_kv.attention.backend import AttentionBackend, Length
from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.attention.importance import add_importance, apply_importance, compute_importance
from sparse_kv.cache.io import identity, tensor_file
from sparse_kv.cache.io import sequences as sequence_io
from sparse_kv.cache.kv_cache import KVCache, RowReader
from sparse_kv.cache.sequence import Sequence, native_batch
from sparse_kv.core import checks, interrupts, memory
from sparse_kv.core.options import CacheOptions, Shape
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.cpu_infer import CPUInfer, blocks_of
from sparse_kv.gpu import streams
from sparse_kv.ops import importance, prefill
from sparse_kv.ops.prefill import AttentionParams
from sparse_kv.policies.base import SparsePolicy
from sparse_kv.policies.translate import with_policy

INTEGERS = (torch.int32, torch.int64)
# The constructor's other arguments go to CacheOptions under their own names.
NOT_OPTIONS = ("config", "device", "threads_num", "use_attn_sparsity", "max_batch_size", "attn_sparsity_path")


@dataclass(eq=False, repr=False)
class DynamicScaledDotProductAttention:
    """Attention for every layer of one model, over a cache in host memory. docs/api.md has the details."""

    max_seq_len: int
    block_size: int
    config: Any
    device: torch.device | str | int
    local_windows_len: int
    topk: int
    threads_num: int
    anchor_type: str = "DYNAMIC"
    kv_type: str = "FP16"
    dense_layer_num: int = 0
    anchor_num: int = 1
    block_selection_mode: str = "SHARED"
    layer_step: int = 1
    token_step: int = 1
    preselect_block: bool = False
    preselect_block_count: int = 96
    prefill_chunk_size: int = 20480
    use_attn_sparsity: bool = False
    _: KW_ONLY
    v_type: str | None = None
    key_transform: bool | None = None
    max_batch_size: int = 32
    attn_sparsity_path: str | os.PathLike[str] = sparsity_log.DEFAULT_PATH
    policy: SparsePolicy | None = None
    gpu_cache_gb: float | str = 0.0

    def __post_init__(self) -> None:
        self.use_attn_sparsity = checks.flag("use_attn_sparsity", self.use_attn_sparsity)
        self.max_batch_size = checks.integer("max_batch_size", self.max_batch_size, 1, 4096)
        self.remaining_length = 0
        self._device = checks.device("device", self.device)
        self._shape = Shape.of(self.config)
        checks.integer("local_windows_len", self.local_windows_len)
        names = (x.name for x in fields(DynamicScaledDotProductAttention) if x.name not in NOT_OPTIONS)
        arguments = {name: getattr(self, name) for name in names}
        arguments.update(topk=-1 if self.topk is None else self.topk, policy=None)
        options = CacheOptions(**arguments)
        self._blocks = -(-options.max_seq_len // options.block_size)
        capacity = checks.integer("max_batch_size * max_seq_len / block_size", self.max_batch_size * self._blocks)
        store = BlockStore(self._shape, with_policy(options, self.policy), capacity)
        threads = checks.integer("threads_num", self.threads_num, 1)
        self.cpu_infer = CPUInfer(threads)
        self.local_thread = blocks_of(store, self.anchor_num, threads, self.max_batch_size)
        self._cache = KVCache(store, self.cpu_infer._pool)
        self._backend, self._sequences = AttentionBackend(self._cache), list[Sequence]()
        self._params = AttentionParams(self._shape.head_dim**-0.5)
        self._scratch = torch.empty(0)
        self._steps = [0] * self._shape.layers
        # What each layer has stored, so that a wrong past_len is refused without waiting for the GPU.
        self._lengths: list[int | None] = [0] * self._shape.layers
        self._replayed = False
        self.prefix_block_table = torch.empty(0, self._blocks, dtype=torch.int32, device="cpu")
        self._use_rows("bsz", 1)

    @property
    def preselect_block_table(self) -> torch.Tensor:
        """The first sequence's blocks, int32 [layers, preselect_block_count], best first. -1 fills unused places."""
        table = torch.full((self._shape.layers, self.preselect_block_count), -1, dtype=torch.int32)
        for layer, (_, blocks) in self._sequences[0].preselected.items():
            table[layer, : len(blocks)] = torch.tensor(blocks, dtype=torch.int32)
        return table

    @property
    def cache_importance(self) -> torch.Tensor:
        """Scratch for scores, float32 [blocks, block_size, q_heads]. It is allocated when first read."""
        if len(self._scratch) < self.prefix_block_table.numel():
            size = (self.prefix_block_table.numel(), self.block_size, self._shape.q_heads)
            with torch.inference_mode(False):
                grown = torch.zeros(size, dtype=torch.float32, device=self._device)
            grown.view(-1)[: self._scratch.numel()] = self._scratch.view(-1)
            self._scratch = grown
        return self._scratch

    @memory.reported
    @torch.no_grad()
    def apply(
        self,
        layer_idx: int,
        bsz: int,
        past_len: Length,
        query_states: torch.Tensor,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        mode: str = "prefill",
        generate_token_idx: int = -1,
    ) -> torch.Tensor:
        """Stores [bsz, len, heads, dim] at `past_len` and attends. Returns [bsz, q_heads, len, dim]."""
        if mode not in ("prefill", "generate"):
            raise ValueError(f"mode is {mode!r}, and needs 'prefill' or 'generate'")
        layer, bsz = self._layer(layer_idx), self._use_rows("bsz", bsz)
        q = self._queries("query_states", query_states, bsz, 1 if mode == "generate" else None)
        size = (bsz, q.shape[1], self._shape.kv_heads, self._shape.head_dim)
        k = checks.tensor("key_states", key_states, size, (q.dtype,), self._device)
        v = checks.tensor("value_states", value_states, size, (q.dtype,), self._device)
        if mode == "generate":
            index = checks.integer("generate_token_idx", generate_token_idx, -1)
            return self._generate(layer, past_len, q[:, 0], k[:, 0], v[:, 0], index).unsqueeze(2)
        if q.shape[1] == 0:
            raise ValueError("query_states has no tokens, and needs at least one")
        return self._prefill(layer, checks.integer("past_len", past_len), q, k, v).transpose(1, 2)

    def _prefill(self, layer: int, past: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        remaining = checks.integer("remaining_length", self.remaining_length, -checks.MAX_TOKENS)
        later, sequences = max(0, remaining - q.shape[1]), self._sequences[: len(q)]
        batch = ForwardBatch(tuple(BatchEntry(each, past, q.shape[1], Mode.PREFILL, later) for each in sequences))
        with self._writing(layer, [past] * len(q), k, v):
            out = self._backend.forward(layer, q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), self._params, batch)
        self._lengths[layer], self._steps[layer] = past + q.shape[1], 0
        # A single token left over will arrive as "generate", so this is the last chance then too.
        if self._cache.options.needs_importance and remaining <= max(self.prefill_chunk_size, q.shape[1] + 1):
            for sequence in sequences:
                compute_importance(self._cache, sequence, layer)
        return out.unflatten(0, q.shape[:2])

    @contextlib.contextmanager
    def _writing(self, layer: int, pasts: list[int], k: torch.Tensor, v: torch.Tensor) -> Iterator[None]:
        """Checks a whole batch of chunks before any is written, and afterwards prepares the layer for capture."""
        if len(pasts) > 1:
            self._backend.synchronize()
            self._cache.store.check_values(k, v)
            batch = native_batch(self._sequences[: len(pasts)], torch.tensor(pasts, dtype=torch.int32, device="cpu"))
            self._cache.run(self._cache.store.native.claim(batch, layer, k.shape[1], False))
        try:
            yield
        finally:
            if k.is_cuda and not streams.capturing(k.device):
                self._backend.prepare_capture(layer, self._sequences, k)

    def _generate(
        self, layer: int, past: Length, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, index: int
    ) -> torch.Tensor:
        captured = streams.capturing(q.device)
        self._replayed |= captured
        if isinstance(past, torch.Tensor) and q.is_cuda and (past.is_cuda or captured):
            checks.tensor("past_len", past.reshape(-1), (1,), INTEGERS, None)
            length = None
        else:
            past = checks.integer("past_len", past)
            length, known = past + 1, None if self._replayed or q.is_cpu else self._lengths[layer]
            self._cache.options.check_length(length)
            if known is not None and past > known:
                raise ValueError(f"past_len is {past}, and layer {layer} has stored only {known} tokens")
        step = self._steps[layer] if index < 0 else index
        log = functools.partial(sparsity_log.append, self.attn_sparsity_path, step) if self.use_attn_sparsity else None
        self._cache.params[layer] = self._params
        out = self._backend.decode(layer, self._sequences[: len(q)], (q, k, v), ForwardBatch((), log), past, index)
        self._lengths[layer], self._steps[layer] = length, step + 1
        return out

    def calc_anchor(self, cache_seqlens: Length) -> None:
        """Brings the anchors up to date now, which decoding would otherwise do."""
        self._run(self._cache.store.native.summarize(self._all_rows(cache_seqlens)))

    def clear_importance(self, cache_seqlens: Length) -> None:
        """Zeroes importance, and keeps the anchors made from it."""
        self._run(self._cache.store.native.clear_importance(self._all_rows(cache_seqlens)))

    def clear_kvcache(self, cache_seqlens: Length) -> None:
        """Forgets the blocks that hold the first tokens. The sequences then start again from nothing."""
        batch = self._all_rows(cache_seqlens)
        self._run(self._cache.store.native.clear_blocks(batch))
        if batch.lengths:
            for sequence in self._sequences:
                sequence.truncate(0)
            self._cache.reset_policy()
            self._lengths = [0] * self._shape.layers

    @memory.reported
    @torch.no_grad()
    def swap_in_and_swap_out(
        self, layer_idx: int, past_len: torch.Tensor, q_len: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores a chunk, and returns the layer's whole keys and values, [bsz, whole blocks, kv_heads, dim]."""
        layer, pasts = self._layer(layer_idx), self._offsets("past_len", past_len, None)
        size = (len(pasts), checks.integer("q_len", q_len, 1), self._shape.kv_heads, self._shape.head_dim)
        checks.tensor("key", key, size, device=self._device)
        checks.tensor("value", value, size, (key.dtype,), self._device)
        tokens = -(-(max(pasts) + size[1]) // self.block_size) * self.block_size
        whole = key.new_zeros(2, size[0], tokens, *size[2:])
        with self._writing(layer, pasts, key, value):
            for b, past in enumerate(pasts):
                self._backend.write(layer, self._sequences[b], past, key[b], value[b])
                pieces = RowReader(self._cache, self._sequences[b]).pieces(layer, 0, past, key)
                whole[:, b, : past + size[1]] = torch.cat([*pieces, torch.stack([key[b], value[b]])], 1)
        self._lengths[layer] = None
        return whole[0], whole[1]

    @torch.no_grad()
    def get_attn_score_one_block(
        self,
        batch_idx: int,
        max_block_num: int,
        query: torch.Tensor,
        key: torch.Tensor,
        offset: Length,
        width: int,
        mask_mode: str | None = None,
        use_softmax: bool = True,
    ) -> None:
        """Adds scores, summed over the queries, to `width` tokens of `cache_importance` from `offset`."""
        if mask_mode not in (None, "tril", "triu"):
            raise ValueError(f"mask_mode is {mask_mode!r}, and needs None, 'tril' or 'triu'")
        b = checks.integer("batch_idx", batch_idx, 0, self.max_batch_size - 1)
        room = min(checks.integer("max_block_num", max_block_num, 1), self._blocks) * self.block_size
        offset = checks.integer("offset", offset, 0, room)
        width = checks.integer("width", width, 1, room - offset)
        checks.tensor("query", query, (None, self._shape.q_heads, self._shape.head_dim), device=self._device)
        checks.tensor("key", key, (width, self._shape.kv_heads, self._shape.head_dim), device=self._device)
        self._use_rows("batch_idx", b + 1)
        visible = prefill.band(len(query), width, width if mask_mode is None else width - len(query), 0, key.device)
        scale = self._params.scale if use_softmax else None
        totals = importance.received(query, key, ~visible if mask_mode == "triu" else visible, scale)
        self._scratch_of(b)[offset : offset + width] += totals

    @torch.no_grad()
    def get_attn_score(
        self, layer_idx: int, batch_size: int, offset: torch.Tensor, width: int, query: torch.Tensor, key: torch.Tensor
    ) -> None:
        """Adds to a layer's importance each key's raw q.k with the queries whose local window holds the key."""
        layer = self._layer(layer_idx)
        for b, (q, k) in enumerate(self._chunks(batch_size, offset, width, query, key)):
            totals = importance.windowed(q, k, self.local_windows_len)
            self._scratch_of(b).zero_()[: len(k)] = totals
            add_importance(self._cache, self._sequences[b], layer, totals)

    @torch.no_grad()
    def get_preselect_block_table_and_attn_score(
        self,
        layer_idx: int,
        batch_size: int,
        offset: torch.Tensor,
        width: int,
        query: torch.Tensor,
        key: torch.Tensor,
        union_with_last_layer: bool = True,
    ) -> None:
        """Computes importance from the last 128 queries and preselects, as `apply` does on a prompt's last chunk."""
        layer = self._layer(layer_idx)
        for b, (q, k) in enumerate(self._chunks(batch_size, offset, width, query, key)):
            totals = importance.importance(q[-importance.LAST_QUERIES :], [k].copy, len(k), self._params)
            self._scratch_of(b).zero_()[: len(k)] = totals
            apply_importance(self._cache, self._sequences[b], layer, totals, union_with_last_layer)

    def get_attn_sparsity(
        self,
        q_in: torch.Tensor,
        layer_idx: int,
        block_table: torch.Tensor,
        cache_seqlens: torch.Tensor,
        block_table_origin: torch.Tensor,
        cache_seqlens_origin: torch.Tensor,
        generate_token_idx: int = 0,
        topk: int | None = None,
        local: int | None = None,
        output_path: str | os.PathLike[str] = sparsity_log.DEFAULT_PATH,
    ) -> None:
        """Appends a JSON line per head, with the share of dense attention that the selection holds."""
        q = self._queries("q_in", q_in, None, 1, anywhere=True).cpu()
        mass = torch.empty(len(q), self._shape.q_heads, dtype=torch.float32, device="cpu")
        tables = (block_table, cache_seqlens, block_table_origin, cache_seqlens_origin)
        on_host = (x.cpu() if isinstance(x, torch.Tensor) else x for x in tables)
        self._run(self.local_thread.get_attn_sparsity(q, mass, layer_idx, *on_host, generate_token_idx, topk, local))  # type: ignore[call-arg, arg-type]
        sparsity_log.append(output_path, int(generate_token_idx), int(layer_idx), mass)

    @memory.reported
    def save(self, path: str | os.PathLike[str], length: Length) -> None:
        """Saves the first `length` tokens of every layer, for the first sequences that have as many."""
        path, length = checks.path("path", path), checks.integer("length", length)
        self._backend.synchronize()
        if length > (stored := self._sequences[0].stored_length()):
            raise ValueError(f"length is {length}, and some layer has stored only {stored} tokens")
        sequences = list(itertools.takewhile(lambda each: each.stored_length() >= length, self._sequences))
        facts, tensors = sequence_io.contents(self._cache, sequences, length)
        tensor_file.write(path, facts | {"settings": identity.settings(self.config)}, tensors)

    @memory.reported
    def load(self, path: str | os.PathLike[str], length: Length) -> None:
        """Replaces the sequences with a file's first `length` tokens. A load that fails changes nothing."""
        path, length = checks.path("path", path), checks.integer("length", length)
        with tensor_file.Reader(path) as reader:
            identity.check_settings(reader, identity.settings(self.config))
            saved = sequence_io.SavedSequences(reader, self._cache, self._device, length)
            self._backend.synchronize()
            saved.blocks.check([each.native for each in self._sequences])
            count = self._use_rows("the file", len(saved.blocks.lengths))
            sequences = self._sequences[:count]
            with interrupts.deferred():
                saved.fill(sequences)
                self._cache.reset_policy()
                self._steps = [layer.steps for layer in saved.blocks.layers[0]]
                self._lengths = [None] * self._shape.layers
        # A graph that was captured before the load may be replayed without another call.
        for device in self._backend.devices.values():
            for layer, dtype in list(device.dtypes.items()):
                for sequence in sequences:
                    self._backend.restore_gpu_state(sequence, layer, self._device, dtype)
                self._backend.prepare_capture(layer, self._sequences, torch.empty(0, dtype=dtype, device=self._device))

    def _layer(self, layer_idx: int) -> int:
        return checks.integer("layer_idx", layer_idx, 0, self._shape.layers - 1)

    def _use_rows(self, name: str, count: int) -> int:
        """Creates sequences until there are `count`. The blocks of sequence b are the b-th stretch of the store."""
        count, rows = checks.integer(name, count, 1), len(self.prefix_block_table)
        if count > self.max_batch_size:
            raise ValueError(f"{name} needs {count} sequences, and max_batch_size is {self.max_batch_size}")
        if count > rows:
            more = torch.arange(rows * self._blocks, count * self._blocks, dtype=torch.int32, device="cpu")
            self.prefix_block_table = torch.cat([self.prefix_block_table, more.view(-1, self._blocks)])
            for b, table in enumerate(self.prefix_block_table):
                if b == len(self._sequences):
                    self._sequences.append(Sequence(self._cache.store, table))
                self._sequences[b].table = table
            if self._cache.policy is not None:
                self._cache.policy.block_limit = self.prefix_block_table.numel()
        return count

    def _all_rows(self, cache_seqlens: Length) -> NativeBatch:
        length = min(checks.integer("cache_seqlens", cache_seqlens), self.max_seq_len)
        return native_batch(self._sequences, length)

    def _run(self, task: Any) -> None:
        self._backend.synchronize()
        self._cache.run(task)

    def _queries(self, name: str, q: Any, size: int | None, tokens: int | None, anywhere: bool = False) -> torch.Tensor:
        shape = (size, tokens, self._shape.q_heads, self._shape.head_dim)
        return checks.tensor(name, q, shape, device=None if anywhere else self._device)

    def _offsets(self, name: str, offsets: torch.Tensor, size: int | None) -> list[int]:
        values = checks.tensor(name, offsets, (size,), INTEGERS, None).tolist()
        self._use_rows(name, len(values))
        return [checks.integer(name, value, 0, self.max_seq_len) for value in values]

    def _chunks(
        self, batch_size: int, offset: torch.Tensor, width: int, query: torch.Tensor, key: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each sequence's chunk of queries, and its keys up to the chunk's end."""
        offsets = self._offsets("offset", offset, checks.integer("batch_size", batch_size, 1))
        width = checks.integer("width", width, 1, self.max_seq_len - max(offsets))
        self._queries("query", query, len(offsets), width)
        checks.tensor("key", key, (len(offsets), None, self._shape.kv_heads, self._shape.head_dim), device=self._device)
        if key.shape[1] < max(offsets) + width:
            raise ValueError(f"key has {key.shape[1]} tokens, and offset + width needs {max(offsets) + width}")
        self._backend.synchronize()
        return [(query[b], key[b, : start + width]) for b, start in enumerate(offsets)]

    def _scratch_of(self, b: int) -> torch.Tensor:
        return self.cache_importance[b * self._blocks : (b + 1) * self._blocks].flatten(0, 1)
