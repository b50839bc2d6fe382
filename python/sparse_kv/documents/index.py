"""Files from `sparse-kv index`: what their headers say."""

import math
import os
import shlex
from typing import Any, NamedTuple

from sparse_kv.cache.io.model_file import ModelFile
from sparse_kv.cache.io.tensor_file import Reader
from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.documents.manifest import Manifest


class Index(NamedTuple):
    """The header of an index."""

    path: str
    model: str
    tokens: int
    kv_type: str
    v_type: str
    long_rope: bool
    quantization: str | None
    manifest: Manifest | None  # the first release wrote none
    notes: dict[str, Any]

    @classmethod
    def of(cls, path: str) -> "Index":
        with Reader(path) as reader, reader.parsing():
            if "model" not in (notes := reader.facts.get("notes", {})):
                raise reader.refusal("is a saved cache, but not one of a document that sparse-kv index has read")
            file = ModelFile(reader)
            manifest = Manifest.parse(notes["sources"], path) if "sources" in notes else None
            cache = (
                file.storage["kv_type"],
                file.storage["v_type"],
                file.info.long_rope,
                reader.facts.get("quantization"),
            )
            return cls(path, str(notes["model"]), file.position, *cache, manifest, dict(notes))

    @classmethod
    def finished(cls, path: str) -> "Index":
        """Opens an index that has its whole document."""
        if (index := cls.of(path)).notes.get("unfinished"):
            raise ValueError(f"{path} has only a part of its document; run the same sparse-kv index again to finish it")
        return index

    @property
    def settings(self) -> dict[str, Any]:
        """Those that shaped its keys. The first release wrote none."""
        return self.notes.get("settings", {})

    def staleness(self) -> str | None:
        """Returns a warning if the sources have changed since they were read."""
        try:
            changes = list(self.manifest.changes().items()) if self.manifest else []
        except (OSError, ValueError) as error:
            return f"Warning: the sources of {self.path} could not be checked for changes: {error}"
        named = ", ".join(f"{name} ({how})" for name, how in changes[:5])
        more = f" and {len(changes) - 5:,} more" if len(changes) > 5 else ""
        remedy = f"Run sparse-kv index {shlex.quote(self.path)}"
        return f"Warning: {self.path} is out of date: {named}{more}. {remedy}" if changes else None


def index_at(path: str) -> Index | None:
    """Returns the index at a path, or None if there is none that can be read."""
    try:
        return Index.of(path)
    except (OSError, ValueError):
        return None


def with_saved_flags(index: Index | None, name: str | None, flags: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns a model's name and flags. Where none is given, an index's own take the place of the defaults."""
    if index is None:
        return name or DEFAULT_MODEL, flags
    if name is None and os.path.isabs(index.model) and not os.path.exists(index.model):
        raise OSError(
            f"{index.path} was made with the model in {index.model}, which is gone; give its new place with --model"
        )
    own = {"kv_type": index.kv_type, "quantize": index.quantization}
    own["v_type"] = None if index.v_type == index.kv_type else index.v_type  # so that it follows another --kv-type
    own |= {each: index.settings.get(each) for each in ("context", "yarn_orig_ctx")}
    if flags.get("context", math.inf) <= (index.settings.get("yarn_orig_ctx") or 0):  # nothing is left to stretch
        own["yarn_orig_ctx"] = None
    return name or index.model, own | flags


def with_indexing_flags(index: Index | None, name: str | None, flags: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """As `with_saved_flags`, and with those that only the reading of the document has to repeat."""
    settings = index.settings if index else {}
    own = {each: settings[each] for each in ("prefill", "dtype", "system") if each in settings}
    return with_saved_flags(index, name, own | flags)
