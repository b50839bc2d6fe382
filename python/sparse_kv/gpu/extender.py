"""An extend step on a GPU: several tokens of one sequence over one selection. csrc/cuda/extender.h has the kernels."""

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore, NativeBatch
from sparse_kv.gpu import decoder
from sparse_kv.gpu.decoder import Launcher, Step
from sparse_kv.gpu.scratch import Scratch
from sparse_kv.gpu.state import extend_candidates, sketch_tiles

SMALLEST = 16


def padded_tokens(count: int) -> int:
    """Rounds an extend step's tokens up to one of the few sizes that have buffers, and graphs."""
    return max(SMALLEST, 1 << (count - 1).bit_length())


def working_bytes(store: BlockStore, length: int) -> int:
    """Estimates the GPU memory that extend steps take, up to this length."""
    options, shape = store.options, store.shape
    if options.extend_tokens == 1 or not options.can_extend:
        return 0
    size = padded_tokens(options.extend_tokens)
    sizes = sketch_tiles(store, length), extend_candidates(options, length, size, 0)
    partial_results = 4 * 16 * size * shape.q_heads * shape.head_dim * 2  # in all the sizes together
    return int(native.cuda().scratch(store.layout, 1, shape.kv_heads, *sizes, True, 0, 0)[1]) + partial_results


class Extender(Launcher):
    """Runs extend steps of up to `size` tokens."""

    def __init__(self, store: BlockStore, workers: cpu.Pool, scratch: Scratch, size: int) -> None:
        self._size = size
        tiles = cpu.most_tiles_completed(store.layout, size)
        super().__init__(store, workers, scratch, 1, (size, 2 * store.shape.kv_heads), tiles, 0)

    def _workspace_bytes(self) -> int:
        return int(self._native.extend_workspace_bytes(self._size))

    def step(self, batch: NativeBatch, step: Step, real: torch.Tensor | None) -> torch.Tensor:
        """Takes [tokens, heads, head_dim]. `real`, an int32 on the GPU, says how many of those are not padding."""
        task = self._store.native.extend(
            batch._replace(lengths=self._step_info[:, 0]),
            step.layer,
            *self._token.split(self._store.shape.kv_heads, 1),
            params=step.selection,
            gpu=(self._bell, self._step_info, None, self._new_sketch, decoder.TIMEOUT_SECONDS),
        )  # type: ignore[misc]
        return self._launch(task, step, True, (self._size, len(step.q), 0 if real is None else real.data_ptr()))
