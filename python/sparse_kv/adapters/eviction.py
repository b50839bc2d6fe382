"""Which of the GPU's blocks makes room for another."""

import abc
import pkgutil
from collections.abc import Collection
from typing import Any


class EvictionPolicy(abc.ABC):
    """Chooses which of the GPU's blocks to evict.

    A `block_id` names one of the GPU's blocks, from 0 up. `step` counts the engine's steps.
    """

    def on_block_allocated(self, block_id: int, step: int) -> None:  # noqa: B027
        """The block has been given new contents."""

    def on_block_access(self, block_id: int, step: int) -> None:  # noqa: B027
        """A later step reads the block."""

    @abc.abstractmethod
    def select_victim(self, candidates: Collection[int]) -> int:
        """One of the candidates, which are the blocks that this step does not read."""

    def on_block_evicted(self, block_id: int) -> None:  # noqa: B027
        """The block is empty: it was the victim, or the host has dropped its contents."""


class _Fifo(EvictionPolicy):
    """Evicts the block that was filled first."""

    def __init__(self) -> None:
        self._queue: dict[int, None] = {}

    def on_block_allocated(self, block_id: int, step: int) -> None:
        self._queue[block_id] = None

    def select_victim(self, candidates: Collection[int]) -> int:
        return next(block for block in self._queue if block in candidates)

    def on_block_evicted(self, block_id: int) -> None:
        self._queue.pop(block_id, None)


class _Lru(_Fifo):
    """Evicts the block that was read longest ago."""

    def on_block_access(self, block_id: int, step: int) -> None:
        self.on_block_evicted(block_id)
        self.on_block_allocated(block_id, step)


def eviction_class(name: Any) -> type[EvictionPolicy]:
    needs = "'lru', 'fifo' or the dotted path of an EvictionPolicy"
    if not isinstance(name, str):
        raise TypeError(f"offload_policy is {name!r}, and needs a string: {needs}")
    if built_in := {"lru": _Lru, "fifo": _Fifo}.get(name.lower()):
        return built_in
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"offload_policy is {name!r}, and needs {needs}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, EvictionPolicy)):
        raise TypeError(f"offload_policy is {name!r}, which is no subclass of EvictionPolicy")
    return found
