"""Which sequences have state on the GPU: their sketch, latest rows and hot rows."""

from collections import deque
from collections.abc import Callable

from sparse_kv.engine.commands import Command, MoveGpuState
from sparse_kv.engine.radix_tree import RadixTree

# Retired sequences that may keep theirs.
MAX_RETAINED = 8


class GpuBudget:
    """Counts the GPU state of running sequences, and lets the latest retired ones keep theirs while there is room.

    A request that continues one of those takes its state over. Otherwise the sketch is made again from the host's
    rows, which all have to cross the bus.
    """

    def __init__(
        self, limit: int, state_bytes: Callable[[int], int], tree: RadixTree, commands: deque[Command]
    ) -> None:
        self._limit, self._state_bytes, self._tree, self._commands = limit, state_bytes, tree, commands
        self._running: dict[int, int] = {}  # bytes, by sequence
        self._retained: dict[int, tuple[int, int]] = {}  # bytes and length, oldest first
        self._running_bytes = 0

    def fits(self, tokens: int) -> bool:
        return not self._running or self._running_bytes + self._state_bytes(tokens) <= self._limit

    def start(self, key: int, tokens: int) -> None:
        """Counts a sequence that has just been forked. It takes over a state of which it can use half or more."""
        size, donor = self._state_bytes(tokens), self._tree.closest(key, self._retained)
        if donor.key is not None and 2 * donor.length >= self._retained[donor.key][1]:
            size = max(size, self._retained.pop(donor.key)[0])
            self._commands.append(MoveGpuState(donor.key, key, donor.length))
        self._running[key] = size
        self._running_bytes += size
        self.retain_within(self._limit - self._running_bytes)

    def retire(self, key: int, length: int) -> None:
        self._running_bytes -= (size := self._running.pop(key))
        if size:
            self._retained[key] = (size, length)

    def hand_over(self, key: int, heir: int, length: int) -> None:
        """Passes the state of a sequence that is about to go to one that has all its tokens."""
        if key in self._retained and heir not in self._retained and heir not in self._running:
            self._retained[heir] = self._retained.pop(key)
            self._commands.append(MoveGpuState(key, heir, length))

    def forget(self, key: int) -> None:
        self._retained.pop(key, None)

    def retain_within(self, left: int) -> None:
        """Drops the smallest retired states past their number, and the oldest past so many bytes."""
        retained = self._retained
        while retained and (len(retained) > MAX_RETAINED or sum(size for size, _ in retained.values()) > left):
            key = min(retained, key=retained.__getitem__) if len(retained) > MAX_RETAINED else next(iter(retained))
            del retained[key]
            self._commands.append(MoveGpuState(key))
