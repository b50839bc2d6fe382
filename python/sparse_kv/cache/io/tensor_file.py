"""The container of saved caches: safetensors with a version and checksums (docs/format.md).

The safetensors library writes only tensors that lie whole in memory, and a layer's blocks do not. So both
directions are streamed here, a chunk at a time.
"""

import contextlib
import json
import math
import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from sparse_kv.cache.io import atomic
from sparse_kv.core import memory

FORMAT = "sparse_kv"
VERSION = 1
CHECKSUMS = "checksums"
DIGEST_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
CHUNK_BYTES = 1 << 20  # it stays in the CPU's cache between being read, summed and copied
FLUSH_BYTES = 32 << 20
DTYPES = {
    "I64": torch.int64,
    "F32": torch.float32,
    "I32": torch.int32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U8": torch.uint8,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class FileError(OSError, ValueError):
    """A file that cannot be loaded because of what it holds."""


class Source(NamedTuple):
    """A tensor to be written. Each chunk is used up before the next is asked for."""

    dtype: torch.dtype
    shape: Sequence[int]
    chunks: Iterable[memoryview]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Source":
        """Wraps a tensor on any device. Nothing is copied until it is written."""
        step = max(1, FLUSH_BYTES * len(tensor) // max(1, tensor.nbytes))
        return cls(tensor.dtype, tensor.shape, map(bytes_of, tensor.split(step)))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


def write(path: str, facts: Mapping[str, Any], tensors: Mapping[str, Source], mode: int = 0o666) -> None:
    """Writes a file. Empty tensors are left out, and the widest types go first, so that every tensor is aligned."""
    ordered = sorted((item for item in tensors.items() if item[1].size), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": FORMAT, "version": str(VERSION), "cache": json.dumps(facts)}}
    end = 0
    for name, source in [*ordered, (CHECKSUMS, Source(torch.uint8, (1 + len(ordered), DIGEST_BYTES), ()))]:
        offsets = [end, end := end + source.size]
        header[name] = {"dtype": DTYPE_NAMES[source.dtype], "shape": list(source.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the cache has {len(ordered):,} tensors, more than one file can list; save fewer sequences")
    start = struct.pack("<Q", len(text)) + text
    with atomic.replacing(path, len(start) + end, mode) as file:
        digests, written, flushed = [xxhash.xxh3_64_digest(start)], file.write(start), 0
        for _, source in ordered:
            checksum = xxhash.xxh3_64()
            for chunk in source.chunks:
                checksum.update(chunk)
                written += file.write(chunk)
                if written - flushed >= FLUSH_BYTES:
                    # This advice starts the disk on what is written, which would otherwise wait for the final sync.
                    with contextlib.suppress(OSError):
                        os.posix_fadvise(file.fileno(), flushed, written - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = written
            digests.append(checksum.digest())
        file.write(b"".join(digests))


class _Entry(NamedTuple):
    """A tensor's place in the file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    begin: int
    end: int


class Reader:
    """An open file. Its header is checked against its size and checksum at once, and a tensor as it is read."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not block
        try:
            self._open()
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def refusal(self, cause: str) -> FileError:
        return FileError(f"{self.path} {cause}")

    def damage(self, cause: str) -> FileError:
        return self.refusal(f"is damaged: {cause}")

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Reports as damage the errors of code that takes the header's facts to be as they should."""
        try:
            yield
        except FileError:
            raise
        except KeyError as error:
            raise self.damage(f"its header lacks {error}") from None
        except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
            raise self.damage(f"its header is invalid ({str(error)[:200]})") from None

    def _open(self) -> None:
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise self.refusal("is not a regular file")
        start = os.pread(self._descriptor, 9, 0)
        if len(start) < 9:
            raise self.refusal(f"is cut short, or is not a saved cache: it has {len(start)} bytes")
        (size,) = struct.unpack("<Q", start[:8])
        if start[8:] != b"{" or size > MAX_HEADER_BYTES:
            raise self.refusal("is not a saved cache")
        self._require_size(status.st_size, 8 + size)
        start = bytes(self._read(0, bytearray(8 + size)))
        with self.parsing():
            header = json.loads(start[8:].decode())
            metadata = header.pop("__metadata__", None) or {}
            if metadata.get("format") != FORMAT:
                raise self.refusal("is a safetensors file, but not a saved cache")
            if (version := int(metadata["version"])) > VERSION:
                raise self.refusal(f"has format version {version}, and this release reads {VERSION}; upgrade sparse_kv")
            entries = sorted(
                ((name, _entry(name, fields, len(start))) for name, fields in header.items()), key=lambda x: x[1].begin
            )
            self._entries, end = dict(entries), len(start)
            for name, entry in entries:
                if entry.begin != end:
                    raise self.damage(f"its tensor {name} does not follow the one before")
                end = entry.end
            self._require_size(status.st_size, end)
            if status.st_size > end:
                raise self.damage(f"it has {status.st_size - end:,} bytes after its end")
            last = self._entries.pop(CHECKSUMS)
            if (last.end, last.end - last.begin) != (end, len(entries) * DIGEST_BYTES):
                raise self.damage("it does not end in a checksum for each tensor")
            sums = self._read(last.begin, bytearray(last.end - last.begin))
            first, *digests = (bytes(sums[at : at + DIGEST_BYTES]) for at in range(0, len(sums), DIGEST_BYTES))
            if xxhash.xxh3_64_digest(start) != first:
                raise self.damage("its header does not match its checksum")
            self._digests, self._unread = dict(zip(self._entries, digests, strict=True)), set(self._entries)
            self.facts: dict[str, Any] = {**json.loads(metadata["cache"])}

    def _require_size(self, size: int, needed: int) -> None:
        if size < needed:
            raise self.refusal(f"is cut short: it has {size:,} bytes, and its header needs {needed:,}")

    def _read(self, offset: int, target: bytearray | memoryview) -> memoryview:
        left = whole = memoryview(target)
        while left:
            if (count := os.preadv(self._descriptor, [left], offset)) == 0:
                raise self.refusal("was cut short while it was being read")
            left, offset = left[count:], offset + count
        return whole

    def names(self) -> list[str]:
        return list(self._entries)

    def count(self, name: str, dtypes: Collection[torch.dtype], each: Sequence[int], most: int) -> int:
        """The length of a tensor that must be [up to `most`, *each]. 0 if the file has none."""
        if (entry := self._entries.get(name)) is None:
            return 0
        if entry.dtype not in dtypes or entry.shape[1:] != tuple(each) or entry.shape[0] > most:
            needed = f"{' or '.join(DTYPE_NAMES[dtype] for dtype in dtypes)} {[f'up to {most}', *each]}".replace(
                "'", ""
            )
            raise self.damage(
                f"its tensor {name} is {DTYPE_NAMES[entry.dtype]} {list(entry.shape)}, and needs {needed}"
            )
        return entry.shape[0]

    def chunks(self, name: str, unit: int = 1) -> Iterator[memoryview]:
        """A tensor's bytes in whole units, through one buffer. The checksum is compared after the last chunk."""
        if (entry := self._entries.get(name)) is None:
            return
        step = min(entry.end - entry.begin, max(1, CHUNK_BYTES // unit) * unit)
        buffer, checksum = memoryview(bytearray(step)), xxhash.xxh3_64()
        for offset in range(entry.begin, entry.end, step):
            chunk = self._read(offset, buffer[: entry.end - offset])
            checksum.update(chunk)
            yield chunk
        self._compare(name, checksum.digest())

    def whole(self, name: str) -> torch.Tensor:
        """A tensor that the file has, of any shape."""
        entry = self._entries[name]
        memory.require(entry.end - entry.begin, f"loading {self.path}")
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self._compare(name, xxhash.xxh3_64_digest(self._read(entry.begin, bytes_of(tensor))))
        return tensor

    def tensor(self, name: str, dtypes: Sequence[torch.dtype], each: Sequence[int], most: int) -> torch.Tensor:
        """Reads a tensor that `count` accepts. It is empty if the file has none."""
        if self.count(name, dtypes, each, most):
            return self.whole(name)
        return torch.empty(0, *each, dtype=dtypes[0], device="cpu")

    def integers(self, name: str, most: int) -> list[int]:
        return self.tensor(name, [torch.int32], (), most).tolist()

    def check_unread(self) -> None:
        """Compares the checksums of the tensors that have not been read."""
        for name in [name for name in self._entries if name in self._unread]:
            for _ in self.chunks(name):
                pass

    def _compare(self, name: str, digest: bytes) -> None:
        if digest != self._digests[name]:
            raise self.damage(f"its tensor {name} does not match its checksum")
        self._unread.discard(name)


def _entry(name: str, fields: Any, start: int) -> _Entry:
    dtype, shape, (begin, end) = DTYPES.get(fields["dtype"]), tuple(fields["shape"]), fields["data_offsets"]
    sized = 1 <= len(shape) <= 8 and all(type(x) is int and 0 <= x < 2**63 for x in (*shape, begin, end))
    if dtype is None or not sized or not 0 < math.prod(shape) * dtype.itemsize == end - begin:
        raise ValueError(f"the type, shape and offsets of {name} disagree")
    return _Entry(dtype, shape, start + begin, start + end)
