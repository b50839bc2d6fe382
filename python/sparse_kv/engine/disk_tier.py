"""The disk tier: prefixes that outlive the process, as chains of segment files (docs/format.md)."""

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import secrets
import shutil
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
FILE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.seg")
# An upper bound on what a file's header and checksums take for each tensor.
HEADER_BYTES_PER_TENSOR = 160
# What is left free for others: this share of the disk, or so many bytes if that is less.
FREE_SHARE, MAX_FREE_BYTES = 0.1, 2 * 10**9
# A large folder is listed less often, so that each lookup or save pays for about this many files.
FILES_PER_CALL = 256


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
        self._folder, self._max_bytes, self._cache, self._spec = Path(folder).absolute(), max_bytes, cache, spec
        self._keys = [xxhash.xxh3_64_hexdigest(json.dumps(each, sort_keys=True).encode()) for each in facts]
        self._tree, self._ids = RadixTree(), itertools.count()
        self._segments: dict[int, _Segment] = {}
        self._children = Counter[int]()
        self._writing: list[_Segment] = []
        self._writer: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "sparse_kv disk tier")
        self._unreadable: set[str] = set()
        self.bytes = self._unscanned = 0
        self._scan()
        if foreign := sum(each.info is None for each in self._segments.values()):
            logger.info("%d files in %s are ignored: other weights or settings made them.", foreign, self._folder)
        self._make_room(0, None)

    def match(self, tokens: np.ndarray) -> tuple[Match, int]:
        """Finds the longest prefix that can be loaded. Also returns how many tokens any file has in common."""
        self.collect()
        self._scan_when_due()
        longest, marked = self._tree.match(tokens)
        return marked if self._spec.recurrent_layers else longest, longest.length

    def load(self, match: Match, sequence: Sequence) -> Sequence | None:
        """Returns a fork of a sequence that goes on to the match's length, or None if a file is damaged or gone.

        Any other OSError, such as too many open files, is raised and leaves the files alone.
        """
        assert match.key is not None
        owner = current = self._segments[match.key]
        fork, start = sequence.fork(gpu=False), sequence.length // cpu.TILE * cpu.TILE
        chain = [(owner, match.length)]
        while (current := chain[-1][0]).info and current.info.begin > start and current.parent:
            chain.append((current.parent, min(chain[-1][1], current.info.begin)))
        try:
            for current, end in reversed(chain):
                if current.written is not None and current.written.exception():
                    self.flush()
                    return None
                if current.info and end > max(start, current.info.begin):
                    segment.load_rows(str(current.path), current.info, fork, start, end)
                    start = end
            current = owner
            segment.load_checkpoint(str(owner.path), fork, self._spec.recurrent_layers)
        except (FileNotFoundError, ValueError) as error:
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
        self.collect()
        self._scan_when_due()
        while True:
            known = self._tree.match(tokens)[0]
            chain = self._chain(parent := None if known.key is None else self._segments[known.key])
            if (gone := next((x for x in chain if not (x.written or os.path.lexists(x.path))), None)) is None:
                break
            self._remove(gone)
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
                full = "the disk" if self._capacity() < self._max_bytes else "cache_dir_gb"
                logger.warning("Only %d of %d tokens are saved, since %s holds no more.", first, len(tokens), full)
                return
            path = self._folder / f"{self._keys[0]}-{secrets.token_hex(8)}.seg"
            parent = self._add(path, size, time.time(), info, parent)
            parent.written = self._start(functools.partial(_write, path, facts, tensors))
            self._writing.append(parent)

    @property
    def busy(self) -> bool:
        """Whether a write is under way. It holds on to its blocks."""
        return any(each.written and not each.written.done() for each in self._writing)

    def flush(self) -> None:
        """Waits for every write."""
        self.collect(wait=True)

    def collect(self, wait: bool = False) -> None:
        """Takes note of the writes that have ended, and drops the segments of those that failed."""
        before = len(self._writing)
        while self._writing and (written := self._writing[0].written) is not None and (wait or written.done()):
            done = self._writing.pop(0)
            if done.id in self._segments and (error := written.exception()) is not None:
                logger.warning("A prefix could not be saved, and stays in memory only: %s", error)
                self._remove(done)
            done.written = None
        if before and not self._writing:  # another server may have written into the same room
            self._scan_when_due()
            self._make_room(0, None)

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
        """Brings the index in line with the folder, which other servers and users change too."""
        self._unscanned = 0
        known = {each.path.name: each for each in self._segments.values()}
        try:
            names = set(os.listdir(self._folder))
        except FileNotFoundError:
            names = set()
        except OSError as error:
            return self._warn_once(str(self._folder), error)
        for name in known.keys() - names:
            if known[name].written is None and known[name].id in self._segments:
                self._remove(known[name])
        found = []
        for path in (self._folder / name for name in names - known.keys() if FILE_NAME.fullmatch(name)):
            try:
                status = path.stat()
                if path.name.partition("-")[0] in self._keys:
                    found.append((segment.read_info(str(path)), path, status))
                else:
                    self._add(path, status.st_size, status.st_mtime)
            except ValueError as error:
                logger.warning("A cached prefix is ignored and deleted: %s", error)
                _delete(path)
            except OSError as error:
                self._warn_once(path.name, error)
        # A segment begins after its parent does, so this order brings parents first.
        for info, path, status in sorted(found, key=lambda each: each[0].begin):
            parent = known.get(info.parent or "")
            parent = parent if parent and parent.id in self._segments else None
            if info.begin <= (parent.info.end if parent and parent.info else 0):
                known[path.name] = self._add(path, status.st_size, status.st_mtime, info, parent)
            elif parent or not (info.parent and os.path.lexists(self._folder / info.parent)):
                logger.warning("A cached prefix is ignored and deleted: %s lacks the file that it continues", path)
                _delete(path)

    def _scan_when_due(self) -> None:
        self._unscanned += 1
        if self._unscanned > len(self._segments) // FILES_PER_CALL:
            self._scan()

    def _warn_once(self, name: str, error: OSError) -> None:
        if name not in self._unreadable and not isinstance(error, FileNotFoundError):
            self._unreadable.add(name)
            logger.warning("Cached prefixes cannot be read now, and are left for later: %s", error)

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

    def _capacity(self) -> int:
        """The most bytes that the folder may hold: its limit, or less if the disk would otherwise fill up."""
        unwritten = sum(each.size for each in self._writing if each.written and not each.written.done())
        try:
            total, _, free = shutil.disk_usage(next(filter(Path.exists, (self._folder, *self._folder.parents))))
        except OSError:
            return self._max_bytes
        room = self.bytes - unwritten + free - min(int(FREE_SHARE * total), MAX_FREE_BYTES)
        return min(self._max_bytes, room) if total else self._max_bytes  # some file systems report no size

    def _make_room(self, size: int, parent: _Segment | None) -> bool:
        """Deletes the segments that nothing continues, least recently used first, until a child of `parent` fits."""
        capacity = self._capacity() if size else self._max_bytes  # a full disk alone deletes nothing
        if size + sum(each.size for each in self._chain(parent)) > capacity:
            return False
        while self.bytes + size > capacity:
            leaves = (each for each in self._segments.values() if not self._children[each.id] and each is not parent)
            oldest = min(leaves, key=lambda each: each.used)
            if (used := _modified(oldest.path)) > oldest.used:  # by another server
                oldest.used = used
            else:
                self._remove(oldest)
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


def _write(path: Path, facts: dict[str, Any], tensors: dict[str, tensor_file.Source]) -> None:
    os.makedirs(path.parent, mode=0o700, exist_ok=True)
    tensor_file.write(str(path), facts, tensors, 0o600)


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
