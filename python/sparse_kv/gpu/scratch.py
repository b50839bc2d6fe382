"""The working memory of selection on one GPU, which all layers and batch sizes share: csrc/cuda/scratch.h."""

from collections.abc import Sequence
from typing import Any

import torch

from sparse_kv.core import memory, native
from sparse_kv.core.store import BlockStore


class Scratch:
    """Buffers on the device and in pinned memory, which grow with the batch and the longest sketch."""

    def __init__(self, store: BlockStore, device: torch.device) -> None:
        self._store, self.device = store, device
        self.rankings = 1 if store.options.block_selection_mode == "SHARED" else store.shape.kv_heads
        self._sizes = (0, 0, 0)  # tokens, tiles, candidates
        self._flag_bytes = 0  # they come first on the host
        self._on_device = self._on_host = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.description = torch.zeros(len(self._carve(0, 0)[0]), dtype=torch.uint8, device=device)

    def bytes(self) -> int:
        return self._on_device.nbytes

    def provide(self, tokens: int, tiles: int, candidates: int) -> None:
        """Makes room for so many tokens at a time, and sketches of up to so many tiles."""
        sizes = tuple(map(max, self._sizes, (tokens, tiles, candidates)))
        if not tiles or sizes == self._sizes:
            return
        torch.cuda.synchronize(self.device)  # torch does not know who is using the pinned memory
        _, device_bytes, host_bytes, flag_bytes = self._carve(0, 0, sizes)
        on_device = torch.zeros(device_bytes, dtype=torch.uint8, device=self.device)
        if host_bytes > len(self._on_host):
            self._on_host = memory.pinned([host_bytes], torch.uint8)
        self._on_device, self._sizes, self._flag_bytes = on_device, (sizes[0], sizes[1], sizes[2]), flag_bytes
        self.clear_ready_flags()
        fields = self._carve(on_device.data_ptr(), self._on_host.data_ptr(), sizes)[0]
        self.description.copy_(torch.frombuffer(bytearray(fields), dtype=torch.uint8))

    def clear_ready_flags(self) -> None:
        """Marks every gather chunk as empty. Nothing may be in flight."""
        self._on_host[: self._flag_bytes].zero_()

    def chosen(self, b: int, count: int) -> list[list[int]]:
        """Returns each ranking's winners among a sequence's `count` candidates at the latest step."""
        batch, _, capacity = self._sizes
        positions = self._on_device.view(torch.int32)[: batch * self.rankings * capacity].view(batch, -1, capacity)
        return [each[each >= 0].tolist() for each in positions[b, :, :count].cpu()]

    def _carve(self, device: int, host: int, sizes: Sequence[int] = (0, 0, 0)) -> Any:
        return native.cuda().scratch(self._store.layout, sizes[0], self.rankings, *sizes[1:], device, host)
