"""CPUInfer and CPUInferKVCache: tasks over a pool of blocks that the caller lays out."""

import functools
import os
from types import SimpleNamespace
from typing import Any

import torch

from sparse_kv.cache.io import blocks as saved
from sparse_kv.cache.io import tensor_file
from sparse_kv.cache.io.file_task import FileTask
from sparse_kv.core import checks, native
from sparse_kv.core.checks import INT32
from sparse_kv.core.native import cpu
from sparse_kv.core.options import ANCHOR_COUNTS, ANCHORS, UNLIMITED, CacheOptions, SelectionParams, Shape
from sparse_kv.core.pool import new_pool
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu import streams

FLOAT32 = (torch.float32,)


class CPUInfer:
    """Runs tasks in the order submitted, each on up to `thread_num` threads, and no more than the usable CPUs."""

    def __init__(self, thread_num: int | None = None) -> None:
        self._pool = new_pool("thread_num", cpu.usable_cpus() if thread_num is None else thread_num)
        self._file_errors: list[Exception] = []

    @property
    def thread_num(self) -> int:
        """The threads in use."""
        return self._pool.threads

    def submit(self, task: cpu.Task | FileTask) -> None:
        """Queues a task and returns at once. The task reads its tensors when it runs."""
        if isinstance(task, FileTask):
            task.start(self._pool, self._pool.submit, self._file_errors)
        else:
            self._pool.submit(_checked_task(task))

    def sync(self) -> None:
        """Waits for all queued work, and raises the first error that a task raised."""
        try:
            self._pool.sync()
        finally:
            self._raise_file_error()

    def submit_with_cuda_stream(self, current_cuda_stream: int, task: cpu.Task | FileTask) -> None:
        """Queues a task when the stream reaches this point. It can be captured in a CUDA graph."""
        submit = functools.partial(streams.submit, self._pool, stream := _checked_stream(current_cuda_stream))
        if not isinstance(task, FileTask):
            submit(_checked_task(task))
        elif native.cuda().capture_id(stream):
            raise RuntimeError("dump_kvcache and load_kvcache cannot be captured in a CUDA graph")
        else:
            task.start(self._pool, submit, self._file_errors)

    def sync_with_cuda_stream(self, current_cuda_stream: int) -> None:
        """Makes the stream, not the host, wait for the pool. Errors of earlier tasks are raised here or by `sync`."""
        streams.wait(self._pool, _checked_stream(current_cuda_stream))
        self._raise_file_error()

    def _raise_file_error(self) -> None:
        if errors := self._file_errors[:]:
            del self._file_errors[: len(errors)]
            raise errors[0]


def _checked_task(task: Any) -> cpu.Task:
    if not isinstance(task, cpu.Task):
        raise TypeError(f"task is a {type(task).__name__}, and needs what a CPUInferKVCache method returns")
    cpu.check_tensors(task)
    return task


def _checked_stream(stream: Any) -> int:
    return checks.integer("current_cuda_stream", stream, 0, 2**64 - 1)


class CPUInferKVCache:
    """A pool of blocks. Row b of a block table (int32 [batch, blocks]) lists the blocks of sequence b in order.

    Methods return a task for `CPUInfer`. Tensors are on the CPU; lengths and offsets are int32 [batch].
    """

    def __init__(
        self,
        layer_num: int = 32,
        kv_head_num: int = 8,
        q_head_num: int = 32,
        head_dim: int = 128,
        block_len: int = 256,
        anchor_num: int = 4,
        anchor_type: str = "FIXED",
        kv_type: str = "Q4_0",
        retrieval_type: str = "SHARED",
        layer_step: int = 1,
        token_step: int = 1,
        layer_offset: int = 0,
        max_thread_num: int = 32,
        max_batch_size: int = 4,
        max_block_num: int = 512,
        *,
        v_type: str | None = None,
    ) -> None:
        shape = Shape.checked(layer_num=layer_num, kv_head_num=kv_head_num, q_head_num=q_head_num, head_dim=head_dim)
        anchor_num = checks.integer("anchor_num", anchor_num)
        usable = max(1, min(anchor_num, checks.integer("block_len", block_len, 1)))
        options = CacheOptions(
            block_size=block_len,
            kv_type=kv_type,
            v_type=v_type,
            key_transform=False,
            anchor_type=anchor_type,
            anchor_num=ANCHOR_COUNTS.get(checks.choice("anchor_type", anchor_type, ANCHORS), usable),
            block_selection_mode=retrieval_type,
            layer_step=layer_step,
            token_step=token_step,
            layer_offset=layer_offset,
            aliases={"block_size": "block_len", "block_selection_mode": "retrieval_type"},
        )
        store = BlockStore(shape, options, checks.integer("max_block_num", max_block_num, 1))
        self._attach(store, anchor_num, max_thread_num, max_batch_size)

    def _attach(self, store: BlockStore, anchor_num: int, max_threads: int, max_batch_size: int) -> None:
        shape, options = store.shape, store.options
        self.config = SimpleNamespace(  # the constructor's arguments
            layer_num=shape.layers,
            kv_head_num=shape.kv_heads,
            q_head_num=shape.q_heads,
            head_dim=shape.head_dim,
            block_len=options.block_size,
            anchor_num=anchor_num,
            anchor_type=options.anchor_type,
            kv_type=options.kv_type,
            retrieval_type=options.block_selection_mode,
            layer_step=options.layer_step,
            token_step=options.token_step,
            layer_offset=options.layer_offset,
            max_thread_num=checks.integer("max_thread_num", max_threads, 1),
            max_batch_size=checks.integer("max_batch_size", max_batch_size, 1),
            max_block_num=store.capacity,
            v_type=options.v_type,
        )
        self._store, self._native = store, store.native
        self._native.limit_threads(self.config.max_thread_num)
        # A row of the batch remembers its latest selection. The second list serves origin tables.
        self._rows: tuple[list[cpu.Sequence], list[cpu.Sequence]] = ([], [])
        self._total = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._physical_order: torch.Tensor | None = None

    def get_cache_total_len(self) -> int:
        """Returns the length that `attn` uses by default."""
        return int(self._total)

    def update_cache_total_len(self, cache_total_len: int) -> None:
        room = min(self.config.max_block_num * self.config.block_len, checks.MAX_TOKENS)
        with torch.inference_mode():  # which may write to tensors made in any mode
            self._total.fill_(checks.integer("cache_total_len", cache_total_len, 0, room))

    def attn_with_kvcache(
        self,
        q_in: torch.Tensor,
        k_in: torch.Tensor,
        v_in: torch.Tensor,
        output: torch.Tensor,
        attn_lse: torch.Tensor,
        layer_idx: int,
        block_table: torch.Tensor,
        cache_seqlens: torch.Tensor,
        generate_token_idx: int = 0,
        topk: int | None = None,
        local: int | None = None,
    ) -> cpu.Task:
        """Stores the new token at `cache_seqlens[b]`, adds 1 to that length in place, selects blocks and attends."""
        batch = self._batch(block_table, cache_seqlens)
        checks.tensor("cache_seqlens", cache_seqlens, (None,), INT32, written=True)
        size = (len(block_table), 1, self.config.kv_head_num, self.config.head_dim)
        k, v = checks.tensor("k_in", k_in, size)[:, 0], checks.tensor("v_in", v_in, size)[:, 0]
        results = self._results(batch, output, attn_lse)
        selection = _selection(topk=topk, local=local)
        return self._decode(batch, layer_idx, q_in, generate_token_idx, selection, k=k, v=v, **results)

    def attn(
        self,
        q_in: torch.Tensor,
        output: torch.Tensor,
        attn_lse: torch.Tensor,
        layer_idx: int,
        generate_token_idx: int,
        block_table: torch.Tensor | None = None,
        cache_seqlens: torch.Tensor | None = None,
        pick_block_num: int | None = None,
        init_block_num: int | None = None,
        local_block_num: int | None = None,
    ) -> cpu.Task:
        """Selects and attends without storing. The three counts are top, sink and window blocks."""
        size = len(checks.tensor("q_in", q_in, (None, 1, None, None)))
        if block_table is None:
            block_table = self._in_order(size)
        batch = self._batch(block_table, self._total.expand(size) if cache_seqlens is None else cache_seqlens)
        selection = _selection(pick_block_num=pick_block_num, local_block_num=local_block_num)
        if init_block_num is not None and (sink := checks.integer("init_block_num", init_block_num, -1)) >= 0:
            selection = selection._replace(sink_blocks=sink)
        return self._decode(
            batch, layer_idx, q_in, generate_token_idx, selection, **self._results(batch, output, attn_lse)
        )

    def get_attn_sparsity(
        self,
        q_in: torch.Tensor,
        attn_sparsity: torch.Tensor,
        layer_idx: int,
        block_table: torch.Tensor,
        cache_seqlens: torch.Tensor,
        block_table_origin: torch.Tensor,
        cache_seqlens_origin: torch.Tensor,
        generate_token_idx: int = 0,
        topk: int | None = None,
        local: int | None = None,
    ) -> cpu.Task:
        """Measures, per query head, the share of dense attention over the origin table that the selection holds."""
        batch = self._batch(block_table, cache_seqlens)
        checks.tensor("block_table_origin", block_table_origin, (len(block_table), None), INT32)
        origin = self._batch(block_table_origin, cache_seqlens_origin, "cache_seqlens_origin", origin=True)
        flat = isinstance(attn_sparsity, torch.Tensor) and attn_sparsity.dim() == 2
        size = (len(block_table), *(() if flat else (1,)), self.config.q_head_num)
        mass = checks.tensor("attn_sparsity", attn_sparsity, size, FLOAT32, written=True)
        selection = _selection(topk=topk, local=local)
        return self._decode(
            batch, layer_idx, q_in, generate_token_idx, selection, mass=mass if flat else mass[:, 0], origin=origin
        )

    def get_and_update_kvcache_fp16(
        self,
        k_cache_cpu: torch.Tensor,
        v_cache_cpu: torch.Tensor,
        layer_idx: int,
        block_table: torch.Tensor,
        max_block_num: int,
        past_len: torch.Tensor,
        q_len: int,
    ) -> cpu.Task:
        """Fills the rows before `past_len[b]` from the cache, and stores the next `q_len` rows in it."""
        batch = self._batch(block_table, past_len, "past_len")
        k, v = self._spans(batch, max_block_num, k_cache_cpu=k_cache_cpu, v_cache_cpu=v_cache_cpu)
        return self._native.write(batch, self._layer(layer_idx), k, v, checks.integer("q_len", q_len))

    def get_kvcache_fp16(
        self,
        k_in: torch.Tensor,
        v_in: torch.Tensor,
        layer_id: int,
        layer_idx: int,
        block_table: torch.Tensor,
        max_block_num: int,
        past_len: torch.Tensor,
    ) -> cpu.Task:
        """Fills the rows before `past_len[b]` from layer `layer_idx`. `layer_id` is unused."""
        batch = self._batch(block_table, past_len, "past_len")
        k, v = self._spans(batch, max_block_num, k_in=k_in, v_in=v_in)
        return self._native.read(batch, self._layer(layer_idx), k, v, 0)

    def update_importance(
        self,
        importance_cache: torch.Tensor,
        layer_idx: int,
        block_table: torch.Tensor,
        max_block_num: int,
        offset: torch.Tensor,
        width: int,
    ) -> cpu.Task:
        """Adds [batch, max_block_num * block_len, q_heads] to the first `offset[b] + width` tokens' totals."""
        batch = self._batch(block_table, offset, "offset")
        size = (len(block_table), self._span(max_block_num), self.config.q_head_num)
        scores = checks.tensor("importance_cache", importance_cache, size)
        return self._native.add_importance(batch, self._layer(layer_idx), scores, checks.integer("width", width))

    def calc_anchor_all_layers(self, block_table: torch.Tensor, cache_seqlens: torch.Tensor) -> cpu.Task:
        """Brings every anchor up to date, which selection would otherwise do when it first needs them."""
        return self._native.summarize(self._batch(block_table, cache_seqlens))

    def clear_importance_all_layers(self, block_table: torch.Tensor, cache_seqlens: torch.Tensor) -> cpu.Task:
        """Zeroes the listed blocks' importance, and keeps the anchors made from that importance."""
        return self._native.clear_importance(self._batch(block_table, cache_seqlens))

    def clear_kvcache_all_layers(self, block_table: torch.Tensor, cache_seqlens: torch.Tensor) -> cpu.Task:
        """Forgets the listed blocks' contents, and gives their memory back."""
        return self._native.clear_blocks(self._batch(block_table, cache_seqlens))

    def dump_kvcache(
        self, block_table: torch.Tensor, cache_total_len: int, tensor_file_path: str | os.PathLike[str]
    ) -> FileTask:
        """Saves the first `cache_total_len` tokens of the blocks that a one-dimensional table lists."""
        table, path = (
            checks.tensor("block_table", block_table, (None,), INT32),
            checks.path("tensor_file_path", tensor_file_path),
        )
        length = checks.integer("cache_total_len", cache_total_len)
        row = self._batch(table[None], self._total, "cache_total_len")._replace(lengths=length)
        return FileTask(
            lambda: tensor_file.write(path, *saved.contents(self._store, [saved.snapshot(self._store, row)]))
        )

    def load_kvcache(self, tensor_file_path: str | os.PathLike[str]) -> FileTask:
        """Restores a file's blocks from block 0 up, and makes its length the cache's total."""
        path, row = checks.path("tensor_file_path", tensor_file_path), self._batch(self._in_order(1), self._total)

        def load() -> None:
            with tensor_file.Reader(path) as reader:
                sequences = saved.SavedBlocks(reader, self._store)
                (length, *others), room = sequences.lengths, self.config.max_block_num * self.config.block_len
                if others:
                    raise reader.refusal(f"holds {1 + len(others)} sequences, and load_kvcache takes one")
                if length > room:
                    raise reader.refusal(f"holds {length} tokens, and max_block_num * block_len is {room}")
                sequences.check(self._rows[0])
                sequences.reserve([row])
                for sequence in self._rows[0]:  # their latest selections are of other tokens
                    sequence.truncate(0)
                sequences.fill([row])
            self.update_cache_total_len(length)

        return FileTask(load)

    def _in_order(self, size: int) -> torch.Tensor:
        if self._physical_order is None:
            self._physical_order = torch.arange(self.config.max_block_num, dtype=torch.int32, device="cpu")
        return self._physical_order.expand(size, -1)

    def _layer(self, layer_idx: int) -> int:
        return checks.integer("layer_idx", layer_idx, 0, self.config.layer_num - 1)

    def _span(self, max_block_num: int) -> int:
        return checks.integer("max_block_num", max_block_num) * self.config.block_len

    def _spans(self, batch: NativeBatch, max_block_num: int, **tensors: torch.Tensor) -> list[torch.Tensor]:
        size = (len(batch.listed), self._span(max_block_num), self.config.kv_head_num, self.config.head_dim)
        return [checks.tensor(name, rows, size, written=True) for name, rows in tensors.items()]

    def _batch(
        self, table: torch.Tensor, lengths: torch.Tensor, name: str = "cache_seqlens", origin: bool = False
    ) -> NativeBatch:
        size = len(checks.tensor("block_table", table, (None, None), INT32))
        if not 1 <= size <= self.config.max_batch_size:
            raise ValueError(
                f"block_table has {size} rows, and needs 1 to max_batch_size ({self.config.max_batch_size})"
            )
        if table.shape[1] == 0:
            raise ValueError("block_table has no columns, and needs at least one block")
        rows = self._rows[origin]
        rows.extend(self._native.new_sequence(False) for _ in range(size - len(rows)))
        return NativeBatch(rows[:size], checks.tensor(name, lengths, (size,), INT32), table, name, trusted=True)

    def _results(self, batch: NativeBatch, output: torch.Tensor, attn_lse: torch.Tensor) -> dict[str, torch.Tensor]:
        size = (len(batch.listed), 1, self.config.q_head_num)
        return {
            "out": checks.tensor("output", output, (*size, self.config.head_dim), written=True)[:, 0],
            "lse": checks.tensor("attn_lse", attn_lse, size, FLOAT32, written=True)[:, 0],
        }

    def _decode(
        self, batch: NativeBatch, layer: int, q_in: torch.Tensor, index: int, selection: SelectionParams, **tensors: Any
    ) -> cpu.Task:
        q = checks.tensor("q_in", q_in, (len(batch.listed), 1, self.config.q_head_num, self.config.head_dim))[:, 0]
        index = checks.integer("generate_token_idx", index)
        return self._native.decode(
            batch, self._layer(layer), q, selection, self.config.head_dim**-0.5, index=index, **tensors
        )


def _selection(**counts: int | None) -> SelectionParams:
    """Checks the top and window counts, under the caller's names. Attention is dense if either is None or -1."""
    top, local = (
        UNLIMITED if count is None else checks.integer(name, count, UNLIMITED) for name, count in counts.items()
    )
    return SelectionParams() if UNLIMITED in (top, local) else SelectionParams(local_blocks=local, top_blocks=top)


def blocks_of(store: BlockStore, anchor_num: int, threads: int, max_batch_size: int) -> CPUInferKVCache:
    """Makes a CPUInferKVCache over an existing store."""
    cache = CPUInferKVCache.__new__(CPUInferKVCache)
    cache._attach(store, anchor_num, threads, max_batch_size)
    return cache
