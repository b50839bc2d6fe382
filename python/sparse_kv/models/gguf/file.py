"""Reading a GGUF model's metadata and tensors, from one file or several."""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGUFValueType

from sparse_kv.models.gguf.locate import paths_of

# Limits on a header, which bound the memory that a damaged one takes. Each is several times the largest model's.
MAX_HEADER_BYTES, MAX_ENTRIES, MAX_ITEMS = 64 << 20, 1 << 15, 1 << 21
START = struct.Struct("<4sIQQ")  # the magic, the version, and the counts of tensors and of metadata
REQUIRED: Any = object()


class Tensor(NamedTuple):
    """Where a tensor lies, and its form."""

    path: str
    offset: int
    size: int  # in bytes
    type: str
    shape: tuple[int, ...]  # in torch's order


class _Reader(gguf.GGUFReader):
    """gguf's reader, which here checks every length, and reads an array at once.

    By itself it makes several objects of each item, which for a vocabulary takes many seconds and up to a gigabyte.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _check(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"it has {len(self.data):,} bytes, and its header describes more")
        if end > MAX_HEADER_BYTES and not hasattr(self, "data_offset"):
            raise ValueError("its header has no end")

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for field in fields:
            if (number := int(field.parts[-2][0])) not in gguf.GGML_QUANT_SIZES:
                cause = f"has {field.name!r:.80} in the unknown type {number}"
                raise UnsupportedError(f"{self.data.filename} {cause}; use a file of another type")
        super()._build_tensors(start_offs, fields)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Returns a field's size, and its value as the only part."""
        kind, count, at = GGUFValueType(raw_type), 1, orig_offs
        if is_array := kind == GGUFValueType.ARRAY:
            item, count = struct.unpack("<IQ", self._get(at, np.uint8, 12))
            kind, at = GGUFValueType(item), at + 12
        if count > MAX_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError("its header has an array that is nested or too long")
        values: Any = []
        if kind == GGUFValueType.STRING:
            data = self.data.data[:MAX_HEADER_BYTES]
            for _ in range(count):
                begin, at = at + 8, at + 8 + int.from_bytes(data[at : at + 8], "little")
                if at > len(data):
                    self._check(at)
                values.append(str(data[begin:at], "utf-8", "replace"))
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[kind], count)
            # By way of its digits, the float32 nearest to 1e-5 becomes 1e-5 again.
            is_float = kind == GGUFValueType.FLOAT32 and not is_array
            values, at = [float(str(numbers[0]))] if is_float else numbers.tolist(), at + numbers.nbytes
        return at - orig_offs, [values if is_array else [values[0]]], [0], [GGUFValueType(raw_type)]


class GgufFile:
    """A GGUF model's header. It holds no file open, and a tensor is read into memory of its own."""

    def __init__(self, name: str) -> None:
        """`name` is a file, any part of a split one, or REPOSITORY:TYPE."""
        self.name = name
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        for path in (paths := paths_of(name)):
            self._read_header(path)
        if (parts := self.get("split.count", int, 0) or 1) != len(paths):
            raise OSError(f"{name} is one of {parts} parts; name them all as in NAME-00001-of-{parts:05}.gguf")
        if self.get("split.tensors.count", int, len(self.tensors)) != len(self.tensors):
            raise self.damage("its parts do not belong together")
        self.architecture: str = self.get("general.architecture", str)

    def _read_header(self, path: str) -> None:
        if not os.path.isfile(path):
            lack = "there is no such file" if path == self.name else f"its part {path} is missing"
            raise FileNotFoundError(f"model is '{self.name}', and {lack}; check the path, or download it")
        with open(path, "rb") as file:
            magic, version, *counts = START.unpack(file.read(START.size).ljust(START.size, b"\0"))
        if magic != b"GGUF":
            raise OSError(f"{path} is not a GGUF file, since it does not start with 'GGUF'; download it again")
        if version not in (2, 3):
            raise OSError(f"{path} has GGUF version {version}; use a little-endian file of version 2 or 3")
        with self.parsing():
            if max(counts) > MAX_ENTRIES:
                raise self.damage(f"its header counts {max(counts):,} entries")
            with np.errstate(all="raise"):
                reader = _Reader(path)
        for key, field in reader.fields.items():
            if not key.startswith("GGUF."):
                value = field.parts[-1]
                self.metadata.setdefault(key, value if field.types[0] == GGUFValueType.ARRAY else value[0])
        ordered = sorted(reader.tensors, key=lambda x: x.data_offset)
        ends = itertools.chain([reader.data_offset], (x.data_offset + x.n_bytes for x in ordered))
        for x, end in zip(ordered, ends, strict=False):
            if x.data_offset < end or x.data_offset % int(reader.alignment) or x.name in self.tensors:
                raise self.damage(f"its tensor {x.name!r:.80} is out of place")
            shape = tuple(reversed(x.shape.tolist()))
            self.tensors[x.name] = Tensor(path, x.data_offset, x.n_bytes, x.tensor_type.name, shape)

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Returns a value of the metadata, which has to be of this type."""
        if key not in self.metadata:
            if default is REQUIRED:
                raise self.damage(f"it lacks {key}")
            return default
        if not isinstance(value := self.metadata[key], kind):
            raise self.damage(f"its {key} is a {type(value).__name__}")
        return value

    def split(self, name: str, rows: dict[str, int]) -> None:
        """Replaces a tensor with these runs of its rows, if they are all of its rows."""
        whole = self.tensors[name]
        if whole.shape[:1] == (sum(rows.values()),):
            offset, row_bytes = self.tensors.pop(name).offset, whole.size // whole.shape[0]
            for part, count in rows.items():
                self.tensors[part] = Tensor(
                    whole.path, offset, count * row_bytes, whole.type, (count, *whole.shape[1:])
                )
                offset += count * row_bytes

    def read(self, name: str, into: torch.Tensor | None = None) -> torch.Tensor:
        """Returns a tensor's bytes, [..., rows, row bytes]. `into` may be a strided view, which is filled by slices."""
        tensor = self.tensors[name]
        if into is None:
            into = torch.empty(tensor.size, dtype=torch.uint8, device="cpu").view(*tensor.shape[:-1], -1)
        with open(tensor.path, "rb") as file:
            file.seek(tensor.offset)
            for target in [into] if into.is_contiguous() else into:
                buffer = target.contiguous()
                if file.readinto(buffer.numpy().data) != buffer.numel():
                    raise self.damage("it was cut short while it was read")
                target.copy_(buffer)
        return into

    def values(self, name: str) -> torch.Tensor:
        """Returns a small tensor's values, in float32."""
        tensor = self.tensors[name]
        values = gguf.dequantize(self.read(name).numpy(), gguf.GGMLQuantizationType[tensor.type])
        return torch.from_numpy(values).reshape(tensor.shape)

    def damage(self, cause: str) -> OSError:
        return OSError(f"{self.name} is damaged: {cause}; download it again")

    def refusal(self, cause: str, remedy: str = "use the model that it was made from") -> "UnsupportedError":
        return UnsupportedError(f"{self.name} {cause}, which sparse_kv cannot load from a GGUF file; {remedy}")

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Reports as damage what a library raises over the file's contents. tokenizers raises plain Exceptions."""
        try:
            yield
        except (OSError, MemoryError, UnsupportedError):
            raise
        except Exception as error:
            raise self.damage(" ".join(str(error)[:300].split()).rstrip(".")) from error


class UnsupportedError(ValueError):
    """A sound file with something that cannot be loaded."""
