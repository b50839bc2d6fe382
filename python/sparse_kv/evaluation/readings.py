"""Prefilling an evaluation's documents, and keeping the result on disk for later runs."""

import functools
import itertools
import json
import logging
from pathlib import Path
from typing import Any

import torch
import xxhash

from sparse_kv.cache.io.identity import ModelIdentity
from sparse_kv.core.options import FORMAT_OF
from sparse_kv.documents.answering import Progress
from sparse_kv.documents.model import Model
from sparse_kv.evaluation.forcing import ForcedCache
from sparse_kv.models.forward import chunk_edges, last_logits
from sparse_kv.policies.base import SparsePolicy
from sparse_kv.policies.hybrid import HybridPolicy

logger = logging.getLogger("sparse_kv")


def prefill(model: Model, cache: ForcedCache, ids: list[int], progress: Progress = lambda _: None) -> torch.Tensor:
    """Feeds a prompt to a cache in chunks, and returns the last token's logits, [1, vocabulary]."""
    for begin, end in itertools.pairwise(chunk_edges(0, len(ids), model.device, model.spec)):
        with cache.followed_by(len(ids) - end):
            scores = last_logits(model.weights, cache, model.tensor(ids[begin:end]))
        progress(end - begin)
    return scores


class Readings:
    """Prefills documents into unquantized caches. With a folder, a dense reading is made only once."""

    def __init__(self, model: Model, folder: Path | None = None) -> None:
        self.model, self._folder = model, folder
        self._quantized: dict[str | None, Readings] = {}
        if folder is not None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def read(self, ids: list[int], policy: SparsePolicy | None, progress: Progress) -> ForcedCache:
        """Returns a cache that holds the tokens, prefilled densely or under a policy."""
        model, path = self.model, None if policy is not None else self._path(ids)
        if path is not None and path.exists():
            try:
                cache = ForcedCache.load(path, model.weights, threads_num=model.threads)
                progress(len(ids))
                return cache
            except (OSError, ValueError) as error:
                logger.warning("A kept reading is ignored, and its document is read again: %s", error)
        # DYNAMIC makes it keep the last queries, for settings that need them. Its budget is never reached.
        options: dict[str, Any] = {"anchor_type": "DYNAMIC", "block_size": 128, "threads_num": model.threads}
        options["policy"] = None if policy is None else HybridPolicy(policy, None)
        cache = ForcedCache(model.config, 1 << 30, FORMAT_OF[model.weights.dtype], **options)
        prefill(model, cache, ids, progress)
        if path is not None:
            try:
                cache.save(path, model=model.weights)
            except OSError as error:
                logger.warning("A reading could not be kept: %s", error)
        return cache

    def quantized(self, quantization: str | None) -> "Readings":
        """The readings of the same model with quantized weights, which are loaded once."""
        if quantization not in self._quantized:
            self._quantized[quantization] = Readings(self.model.quantized(quantization), self._folder)
        return self._quantized[quantization]

    def _path(self, ids: list[int]) -> Path | None:
        """Names a reading's file after all that shapes it."""
        if self._folder is None:
            return None
        return self._folder / f"{xxhash.xxh3_128_hexdigest(json.dumps([self._identity, ids]).encode())}.skv"

    @functools.cached_property
    def _identity(self) -> list[Any]:
        weights = self.model.weights
        identity = ModelIdentity(weights)
        facts = [sorted(identity.settings.items()), identity.weights, str(weights.dtype), weights.device.type]
        return facts if identity.quantization is None else [*facts, identity.quantization]
