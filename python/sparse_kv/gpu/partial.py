"""Sending only part of a piece over the bus: its keys, or some of its blocks. The rest of the piece is then noise."""

import ctypes
import itertools

import torch

from sparse_kv.core import memory
from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore, Layout
from sparse_kv.gpu.transfer import Copier, Runs, Transfer


def chosen_blocks(transfer: Transfer, store: BlockStore, wanted: list[bool]) -> Copier:
    """Copies only the wanted blocks. `wanted` has a flag for each block of the sequence."""
    size = cpu.block_bytes(store.layout)

    def copier(stream: torch.cuda.Stream, first: int, runs: Runs, image: torch.Tensor) -> None:
        done = 0
        for address, length in runs:
            for taken, blocks in itertools.groupby(wanted[first + done : first + done + length // size]):
                count = len(list(blocks))
                if taken:
                    transfer._copy(stream, [(address, count * size)], image[done * size :], to_device=True)
                address, done = address + count * size, done + count

    return copier


def keys_only(transfer: Transfer, store: BlockStore) -> Copier:
    """Copies only the keys. Keys alternate with values, too finely for DMA, so the CPU packs the keys first."""
    size, rows = cpu.block_bytes(store.layout), store.shape.kv_heads * store.options.block_size
    layout = store.layout
    key, value = (
        cpu.block_bytes(Layout(1, 1, 1, layout.head_dim, 32, each, each, False)) // 64
        for each in (layout.k_format, layout.v_format)
    )
    word = torch.int64 if key % 8 == value % 8 == 0 else torch.int16

    def parts(blocks: torch.Tensor) -> list[torch.Tensor]:
        """Returns views of the key rows, and of the key means that follow the rows, if there are any."""
        pairs, rest = blocks.view(-1, size).split([rows * (key + value), size - rows * (key + value)], 1)
        found = [pairs.unflatten(1, (rows, -1))[:, :, :key].view(word)]
        return [*found, rest] if store.options.key_transform else found

    def copier(stream: torch.cuda.Stream, first: int, runs: Runs, image: torch.Tensor) -> None:
        transfer.finish()
        sources = [parts(_host_bytes(*run)) for run in runs]
        with torch.cuda.stream(stream), torch.inference_mode():
            for i, target in enumerate(parts(image[: sum(length for _, length in runs)])):
                packed = memory.staging(target.shape, target.dtype)
                for some, source in zip(packed.split([len(x[i]) for x in sources]), sources, strict=True):
                    some.copy_(source[i])
                target.copy_(packed.to(image.device, non_blocking=True))

    return copier


def _host_bytes(address: int, length: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_uint8 * length).from_address(address), dtype=torch.uint8)
