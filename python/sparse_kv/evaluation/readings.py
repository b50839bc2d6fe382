"""Keeping what an evaluation has read on disk, for its other settings and for later runs."""

import json
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash

from sparse_kv.cache.io import atomic
from sparse_kv.cache.io.identity import ModelIdentity
from sparse_kv.documents.answering import Document, Progress
from sparse_kv.evaluation.settings import Setting

logger = logging.getLogger("sparse_kv")


class Readings:
    """A folder of the engine's dense readings and the reference's responses. Without one, nothing is kept."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._model = folder, list[Any]()
        if folder is not None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def identify(self, weights: Any) -> None:
        """Takes note of the unmodified model, after which every file is named."""
        if self._folder is not None:
            identity = ModelIdentity(weights)
            self._model = [sorted(identity.settings.items()), identity.weights, str(weights.dtype), weights.device.type]

    def read(self, document: Document, ids: list[int], setting: Setting, progress: Progress) -> None:
        """Has an engine read a document, or load it as it was read under a setting that stores the same rows."""
        if self._folder is None or setting.storage is None:
            return document.read(ids, progress)
        if (path := self._folder / self._name("skv", setting.storage, document.model.options.v_type, ids)).exists():
            try:
                document.load(str(path))
                return progress(len(ids))
            except (OSError, ValueError) as error:
                logger.warning("A kept reading is ignored, and its document is read again: %s", error)
        document.read(ids, progress)
        try:
            document.save(str(path), {})
        except OSError as error:
            logger.warning("A reading could not be kept: %s", error)

    def remember(self, facts: Any, compute: Callable[[], Any]) -> Any:
        """Returns the lists and tensors that `compute` gives, from an earlier run if it had the same facts."""
        if self._folder is None:
            return compute()
        if (path := self._folder / self._name("pt", facts)).exists():
            try:
                return torch.load(path, weights_only=True)
            except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                logger.warning("Kept responses are ignored, and their document is read again: %s", error)
        result = compute()
        try:
            with atomic.replacing(str(path), 0, 0o600) as file:
                torch.save(result, file)
        except (OSError, RuntimeError) as error:
            logger.warning("The reference's responses could not be kept: %s", error)
        return result

    def _name(self, ending: str, *facts: Any) -> str:
        return f"{xxhash.xxh3_128_hexdigest(json.dumps([self._model, facts]).encode())}.{ending}"
