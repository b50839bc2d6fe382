"""The disk tier: prefixes that outlive the process, as chains of segment files (docs/format.md)."""

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from sparse_kv.cache.io import segment, tensor_file
from sparse_kv.cache.io.segment import SegmentInfo
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core.native import cpu
from sparse_kv.engine.prefix_cache import MIN_SHARED
from sparse_kv.engine.radix_tree import Match, RadixTree
from sparse_kv.models.spec import ModelSpec

logger = logging.getLogger("sparse_kv")

# A long prefix is cut into segments of this many tokens, so that it can be saved and evicted in parts.
SEGMENT_TOKENS = 16384
FILE_NAME = re.compile(r"([0-9a-f]{16})-[0-9a-f]{16}\.seg")
# An upper bound on what a file's header and checksums take for each tensor.
HEADER_BYTES_PER_TENSOR = 160


@dataclass(eq=False)
class _Segment:
    """One file of the folder. Another model's has no `info`, and is only counted."""

    id: int
    path: Path
    size: int
    used: float  # the time of its last use
    info: SegmentInfo | None = None
    parent: "_Segment | None" = None
    written: Future[None] | None = None  # while that is under way


class DiskTier:
    """Saves sequences in the background, finds them by their tokens, and keeps the folder within a size.

    Each of `facts` must have all that shapes keys and values. Files are made under the first, and read under any.
    """

    def __init__(
        self, folder: str, max_bytes: int, facts: list[dict[str, Any]], cache: KVCache, spec: ModelSpec
    ) -> None:
        self._folder, self._max_bytes, self._cache, self._spec = Path(folder), max_bytes, cache, spec
        self._keys = [xxhash.xxh3_64_hexdigest(json.dumps(each, sort_keys=True).encode()) for each in facts]
        self._tree, self._ids = RadixTree(), itertools.count()
        self._segments: dict[int, _Segment] = {}
        self._children = Counter[int]()
        self._writing: list[_Segment] = []
        self._writer: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "sparse_kv disk tier")
        self.bytes = 0
        self._scan()
        self._make_room(0, None)

    def match(self, tokens: np.ndarray) -> tuple[Match, int]:
        """Finds the longest prefix that can be loaded. Also returns how many tokens any file has in common."""
        self._collect()
        longest, marked = self._tree.match(tokens)
        return marked if self._spec.recurrent_layers else longest, longest.length

    def load(self, match: Match, sequence: Sequence) -> Sequence | None:
        """Returns a fork of a sequence that goes on to the match's length, or None if a file turns out to be bad."""
        assert match.key is not None
        owner = current = self._segments[match.key]
        fork, start = sequence.fork(gpu=False), sequence.length // cpu.TILE * cpu.TILE
        chain = [(owner, match.length)]
        while (current := chain[-1][0]).info and current.info.begin > start and current.parent:
            chain.append((current.parent, min(chain[-1][1], current.info.begin)))
        try:
            for current, end in reversed(chain):
                if current.written is not None:
                    current.written.result()
                if current.info and end > max(start, current.info.begin):
                    segment.load_rows(str(current.path), current.info, fork, start, end)
                    start = end
            current = owner
            segment.load_checkpoint(str(owner.path), fork, self._spec.recurrent_layers)
        except (OSError, ValueError) as error:
            logger.warning("A cached prefix is ignored, and its prompt is read again: %s", error)
            self._remove(current)
            return None
        self._touch(owner)
        return fork

    def save(self, tokens: np.ndarray, sequence: Sequence) -> None:
        """Starts writing what the disk lacks of a sequence with these tokens. Synchronize the backend first."""
        if sequence.recurrent and sequence.length not in sequence.checkpoints:
            sequence = sequence.fork(gpu=False)
            sequence.save_checkpoint(rows=False)
        self._collect()
        known = self._tree.match(tokens)[0]
        parent = None if known.key is None else self._segments[known.key]
        if parent is not None:
            self._touch(parent)
        # A segment needs a token, even if only a checkpoint is new.
        begin, saved = min(known.length, len(tokens) - 1) // cpu.TILE * cpu.TILE, self._tree.marks(tokens)
        unsaved = [at for at in sorted(sequence.checkpoints) if at not in saved and self._spec.recurrent_layers]
        if len(tokens) < MIN_SHARED or (known.length == len(tokens) and not unsaved):
            return
        for first in range(begin, len(tokens), SEGMENT_TOKENS):
            while parent is not None and parent.info is not None and parent.info.begin >= first:
                parent = parent.parent
            end = min(len(tokens), first + SEGMENT_TOKENS)
            marks, unsaved = [at for at in unsaved if at <= end], [at for at in unsaved if at > end]
            info = SegmentInfo(parent.path.name if parent else None, first, tokens[first:end].copy(), marks)
            facts, tensors = segment.contents(self._cache.store, sequence, info)
            size = sum(x.size + HEADER_BYTES_PER_TENSOR for x in tensors.values()) + len(json.dumps(json.dumps(facts)))
            if not self._make_room(size, parent):
                logger.warning("Only %d of %d tokens are saved, since cache_dir_gb holds no more.", first, len(tokens))
                return
            path = self._folder / f"{self._keys[0]}-{secrets.token_hex(8)}.seg"
            parent = self._add(path, size, time.time(), info, parent)
            parent.written = self._start(functools.partial(tensor_file.write, str(path), facts, tensors, 0o600))
            self._writing.append(parent)

    @property
    def busy(self) -> bool:
        """Whether a write is under way. It holds on to its blocks."""
        return any(each.written and not each.written.done() for each in self._writing)

    def flush(self) -> None:
        """Waits for every write."""
        self._collect(wait=True)

    def close(self) -> None:
        """Waits for every write, and makes later ones on the caller's thread: none can start while Python exits."""
        self.flush()
        if self._writer is not None:
            self._writer.shutdown()
        self._writer = None

    def _start(self, write: Callable[[], None]) -> Future[None]:
        if self._writer is not None:
            return self._writer.submit(write)
        written = Future[None]()
        try:
            write()
            written.set_result(None)
        except Exception as error:
            written.set_exception(error)
        return written

    def _scan(self) -> None:
        """Indexes the folder. A segment begins after its parent does, so that order brings parents first."""
        found, foreign = [], 0
        for path in self._folder.iterdir():
            if (name := FILE_NAME.fullmatch(path.name)) is None:
                continue
            try:
                status = path.stat()
                if name[1] in self._keys:
                    found.append((segment.read_info(str(path)), path, status))
                else:
                    foreign += 1
                    self._add(path, status.st_size, status.st_mtime)
            except (OSError, ValueError) as error:
                logger.warning("A cached prefix is ignored and deleted: %s", error)
                _delete(path)
        by_name: dict[str | None, _Segment] = {}
        for info, path, status in sorted(found, key=lambda each: each[0].begin):
            parent = by_name.get(info.parent)
            if info.begin > (parent.info.end if parent and parent.info else 0):
                logger.warning("A cached prefix is ignored and deleted: %s lacks the file that it continues", path)
                _delete(path)
            else:
                by_name[path.name] = self._add(path, status.st_size, status.st_mtime, info, parent)
        if foreign:
            logger.info("%d files in %s are ignored: other weights or settings made them.", foreign, self._folder)

    def _add(
        self, path: Path, size: int, used: float, info: SegmentInfo | None = None, parent: _Segment | None = None
    ) -> _Segment:
        added = _Segment(next(self._ids), path, size, used, info, parent)
        self._segments[added.id] = added
        self.bytes += size
        if parent is not None:
            self._children[parent.id] += 1
        if info is not None:
            self._tree.add(added.id, Match(info.begin, parent.id if parent else None), inherit_marks=False)
            self._tree.extend(added.id, info.tokens)
            for length in info.checkpoints:
                self._tree.mark(added.id, length)
        return added

    def _remove(self, gone: _Segment) -> None:
        """Deletes a segment, and those that continue it."""
        doomed = {gone.id: gone}
        for each in self._segments.values() if self._children[gone.id] else ():  # a child comes after its parent
            if each.parent is not None and each.parent.id in doomed:
                doomed[each.id] = each
        for each in reversed(doomed.values()):
            if each.written is not None and not each.written.cancel():
                each.written.exception()  # which waits
            _delete(each.path)
            self.bytes -= self._segments.pop(each.id).size
            del self._children[each.id]
            if each.parent is not None:
                self._children[each.parent.id] -= 1
            if each.info is not None:
                self._tree.truncate(each.id, 0)

    def _make_room(self, size: int, parent: _Segment | None) -> bool:
        """Deletes the segments that nothing continues, least recently used first, until a child of `parent` fits."""
        if size + sum(each.size for each in self._chain(parent)) > self._max_bytes:
            return False
        while self.bytes + size > self._max_bytes:
            leaves = (each for each in self._segments.values() if not self._children[each.id] and each is not parent)
            self._remove(min(leaves, key=lambda each: each.used))
        return True

    def _chain(self, last: _Segment | None) -> list[_Segment]:
        chain = []
        while last is not None:
            chain.append(last)
            last = last.parent
        return chain

    def _touch(self, last: _Segment) -> None:
        for each in self._chain(last):
            each.used = time.time()
            with contextlib.suppress(OSError):
                os.utime(each.path)

    def _collect(self, wait: bool = False) -> None:
        """Takes note of the writes that have ended, and drops the segments of those that failed."""
        while self._writing and (written := self._writing[0].written) is not None and (wait or written.done()):
            done = self._writing.pop(0)
            if done.id in self._segments and (error := written.exception()) is not None:
                logger.warning("A prefix could not be saved, and stays in memory only: %s", error)
                self._remove(done)
            done.written = None


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
