"""Decode steps as CUDA graphs, one for each of a few batch sizes."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from sparse_kv.attention import Attention, Row
from sparse_kv.engine.model import Attend, Model


def padded_size(count: int) -> int:
    """Every size up to 8, then four for each doubling. The GPU keeps buffers for each size that it has run."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


class Graphs:
    """A graph holds its rows' native sequences. So it is captured over fixed seats, which requests take in turn."""

    def __init__(self, model: Model, attention: Attention, most: int) -> None:
        self._model, self._attention = model, attention
        self._seats: list[Row] = []
        self._spares: list[Row] = []
        self._inputs = torch.zeros(3, most, dtype=torch.int64, device=model.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._warm: set[int] = set()
        self._memory = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def seated(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """Seats that hold these rows' contents, and padding. Nothing may be in flight on entering or leaving."""
        size = padded_size(len(rows)) if rows else 0
        seats, spares = self._rows(self._seats, size), self._rows(self._spares, size - len(rows))
        taken = []
        try:
            for seat, row in zip(seats, [*rows, *spares], strict=True):
                seat.swap(row)
                taken.append((seat, row))
            yield seats
        finally:
            for seat, row in taken:
                seat.swap(row)
            for spare in spares:
                spare.truncate(0)

    def inputs(self, values: list[list[int]]) -> torch.Tensor:
        """Token ids, positions and convolution slots, at addresses that never change."""
        return self._inputs[:, : len(values[0])].copy_(torch.tensor(values, device="cpu"))

    def ready(self, size: int) -> bool:
        """A size's first step is eager, since libraries set themselves up on first use, which a capture forbids."""
        return size in self._warm

    def ran(self, size: int) -> None:
        self._warm.add(size)

    def replay(self, attend: Attend, seats: list[Row]) -> torch.Tensor:
        size = len(seats)
        self._attention.rows = seats
        self._attention.expect_step()
        if size not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
                logits = self._model.logits(attend, self._inputs[0, :size], self._inputs[1, :size], 0)
            self._graphs[size] = graph, logits
        graph, logits = self._graphs[size]
        graph.replay()
        return logits

    def _rows(self, rows: list[Row], count: int) -> list[Row]:
        while len(rows) < count:
            rows.append(Row(self._attention.store.native.new_sequence(True)))
        return rows[:count]
