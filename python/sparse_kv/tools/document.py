"""A document in a cache: read by the model now, or loaded from a file that `index` made."""

import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from sparse_kv.core import checks
from sparse_kv.core.store import Store
from sparse_kv.core.tensor_file import Reader
from sparse_kv.hf import saved
from sparse_kv.hf.cache import SparseCache
from sparse_kv.policies.base import SparsePolicy
from sparse_kv.policies.factory import create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy
from sparse_kv.tools.model import Model, Progress


@dataclass
class Document:
    model: Model
    cache: SparseCache
    tokens: int
    seconds: float  # to read or load it

    @classmethod
    def read(cls, model: Model, cache: SparseCache, ids: list[int], progress: Progress) -> "Document":
        session = cache._session
        model.weights  # noqa: B018  (this loads them, which takes memory and is no part of the time)
        Store(session.shape, session.options, 1).require_room(len(ids))
        start = time.perf_counter()
        int(model.read(cache, ids, progress).argmax())  # which waits for a GPU
        return cls(model, cache, len(ids), time.perf_counter() - start)

    @classmethod
    def load(cls, model: Model, path: str, **options: Any) -> "Document":
        weights, start = model.weights, time.perf_counter()
        cache = SparseCache.load(path, weights, **options)
        return cls(model, cache, cache.get_seq_length(), time.perf_counter() - start)

    def save(self, path: str, ids: list[int]) -> None:
        name = self.model.name
        notes = {"model": os.path.abspath(name) if os.path.isdir(name) else name}
        saved.save(self.cache._session, path, self.model.weights, torch.tensor([ids]), notes)


def reading_policy(name: str) -> SparsePolicy | None:
    """For prefill alone, so that the cache's own budget decides what is decoded."""
    name = checks.choice("prefill", name, ("DENSE", "MINFERENCE", "XATTN"))
    return None if name == "DENSE" else HybridPolicy(create_sparse_policy(name), None)


def indexed(path: str) -> tuple[str, int]:
    """The name of the model that indexed a file, and the document's tokens."""
    with Reader(path) as reader, reader.parsing():
        if "model" not in reader.facts.get("notes", {}):
            raise reader.refusal("is a saved cache, but not one of a document that sparse-kv index has read")
        return str(reader.facts["notes"]["model"]), int(reader.facts["session"]["tokens"])
