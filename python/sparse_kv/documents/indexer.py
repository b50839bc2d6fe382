"""Writing an index: it reuses what an earlier one has, and keeps what it has read if it is stopped."""

import itertools
import logging
import os
import time

import numpy as np

from sparse_kv.cache.io.tensor_file import Reader
from sparse_kv.core.defaults import UNFINISHED
from sparse_kv.documents.answering import Document, Progress
from sparse_kv.documents.index import Index, index_at
from sparse_kv.documents.manifest import Manifest
from sparse_kv.documents.model import DocumentModel
from sparse_kv.documents.sources import Sources
from sparse_kv.engine.radix_tree import common_prefix

logger = logging.getLogger("sparse_kv")

# What has been read is saved this often, or less if saving would otherwise take more than this share of the time.
SAVE_SECONDS, SAVE_SHARE = 30.0, 0.1
# A hybrid model takes a checkpoint before each of the last files, which are the likeliest to be edited next.
CHECKPOINTED_FILES = 4


class Indexer:
    """Orders and tokenizes sources. Then `open` loads what can be reused, and `read` and `save` do the rest."""

    def __init__(self, model: DocumentModel, sources: Sources, path: str) -> None:
        self._model, self._sources, self._path, self._unfinished = model, sources, path, path + UNFINISHED
        self._earlier = [index for each in (self._unfinished, path) if (index := index_at(each))]
        # Those that shape the keys, and that a saved cache does not check by itself.
        self._settings = {name: getattr(model.options, name) for name in ("prefill", "dtype", "quantize")}
        self._settings |= {"system": model.chat.system, "context": model.extended_to}
        if model.options.yarn_orig_ctx:  # left out otherwise, so that the settings equal those of indexes without it
            self._settings["yarn_orig_ctx"] = model.options.yarn_orig_ctx
        if self._earlier and (latest := self._earlier[0]).manifest:
            sources.files = latest.manifest.order(sources.files)
            if model.chat.is_dated and self._serves(latest) and latest.model == model.address:
                model.chat.before = _tokens_of(latest)[: latest.notes["preamble_tokens"]].tolist()
        self.ids = model.encode_document(sources)
        self._notes = {
            "model": model.address,
            "sources": Manifest.record(sources, path),
            "settings": self._settings,
            "preamble_tokens": len(model.chat.before),
        }

    def open(self) -> Document:
        """Starts the engine, with the longest start of the document that an earlier index has."""
        document, ids = Document(self._model, self._model.engine(len(self.ids) + 1)), np.array(self.ids, np.int32)
        for index in sorted(self._earlier, key=lambda x: common_prefix(_tokens_of(x), ids), reverse=True):
            try:
                if not self._serves(index):
                    raise ValueError(f"{index.path} was not made with these settings")
                document.load(index.path, ids)
                break
            except (OSError, ValueError) as error:
                logger.warning("Its tokens are read again: %s", error)
        return document

    def read(self, document: Document, progress: Progress) -> None:
        """Reads the rest of the document. What it has so far is saved beside the index at intervals, and at Ctrl-C."""
        saved, seconds, boundaries = len(document.ids), SAVE_SECONDS, self._boundaries()
        try:
            while len(document.ids) < len(self.ids):
                document.read(self.ids, progress, boundaries, time.monotonic() + seconds)
                if len(document.ids) < len(self.ids):
                    start = time.monotonic()
                    saved = len(document.ids) if self._save_unfinished(document) else saved
                    seconds = max(SAVE_SECONDS, (time.monotonic() - start) / SAVE_SHARE)
        except KeyboardInterrupt:
            if len(document.ids) > saved and self._save_unfinished(document):
                saved = len(document.ids)
            logger.warning("Interrupted. %s tokens are kept, and the same command goes on from there.", f"{saved:,}")
            raise

    def save(self, document: Document) -> None:
        """Puts the whole document in the earlier index's place."""
        if document.read_tokens or [(x.path, x.notes) for x in self._earlier] != [(self._path, self._notes)]:
            document.save(self._path, self._notes)
        if index_at(self._unfinished):
            os.unlink(self._unfinished)

    def _serves(self, index: Index) -> bool:
        """Whether an index was made with these settings. `auto` also takes one that was read densely."""
        prefills = ("auto", "dense") if self._settings["prefill"] == "auto" else (self._settings["prefill"],)
        return any(index.settings == self._settings | {"prefill": each} for each in prefills)

    def _save_unfinished(self, document: Document) -> bool:
        try:
            document.save(self._unfinished, self._notes | {"unfinished": True})
        except OSError as error:
            logger.warning("What has been read so far could not be saved: %s", error)
            return False
        return True

    def _boundaries(self) -> list[int]:
        """Returns the lengths at which the last files begin, for a hybrid model."""
        if not self._model.spec.recurrent_layers:
            return []
        sections, ids = self._sources.sections(), np.array(self.ids, np.int32)
        text, starts = "".join(sections), list(itertools.accumulate(map(len, sections[:-1])))
        heads = (self._model.chat.document(text[:start]) for start in starts[-CHECKPOINTED_FILES:])
        return [common_prefix(np.array(head, np.int32), ids) for head in heads]


def _tokens_of(index: Index) -> np.ndarray:
    with Reader(index.path) as reader:
        return reader.whole("token_ids")[0].numpy().astype(np.int32)
