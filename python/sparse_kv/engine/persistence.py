"""The engine's prefixes on disk: files that users load and save, and the disk tier."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from sparse_kv.cache.io import blocks, model_file
from sparse_kv.cache.io.identity import LATER_SETTINGS, ModelIdentity
from sparse_kv.cache.io.model_file import CacheInfo, ModelFile
from sparse_kv.cache.io.sequences import SavedSequences
from sparse_kv.cache.io.tensor_file import Reader
from sparse_kv.core.native import cpu
from sparse_kv.engine.config import Config
from sparse_kv.engine.disk_tier import DiskTier
from sparse_kv.engine.prefix_cache import MIN_SHARED, PrefixCache
from sparse_kv.engine.radix_tree import Match, common_prefix
from sparse_kv.engine.request import Request
from sparse_kv.engine.scheduler import Scheduler
from sparse_kv.engine.worker import Worker
from sparse_kv.models.checkpoints import float32_vectors

logger = logging.getLogger("sparse_kv")


class Persistence:
    """Moves sequences between a worker and files, and keeps the prefix cache's records in step.

    `apply` has the worker carry out the prefix cache's commands.
    """

    def __init__(self, config: Config, worker: Worker, scheduler: Scheduler, apply: Callable[[], None]) -> None:
        self._config, self._worker, self._scheduler, self._apply = config, worker, scheduler, apply
        self._cache: PrefixCache = scheduler.cache
        self.disk: DiskTier | None = None
        # Read now, since the checkpoint's files may change while the engine runs.
        rounded = config.cache_dir is not None and config.load_format != "dummy" and worker.model.dtype.itemsize == 2
        self._float32_vectors = float32_vectors(config.model) if rounded else []
        self.identify()

    def identify(self) -> None:
        """Takes the model's weights as they are now for those that make the keys and values."""
        config, worker, options = self._config, self._worker, self._worker.cache.options
        self._identity = ModelIdentity(worker.model, config.hf_config)
        if self.disk is not None:
            self.disk.close()
        if config.cache_dir is None:
            return
        # The selection shapes the keys of generated tokens and short prompts.
        shared = {
            "quantization": self._identity.quantization,
            "cache": [blocks.describe(worker.cache.store)["selector"], options.kv_type, options.v_type],
            "selection": [options.selection(0), options.extend_tokens] if options.sparse else None,
            "policy": options.policy and [type(options.policy).__qualname__, repr(options.policy)],
        }
        facts = [shared | {"model": model} for model in self._usable_models()]
        self.disk = DiskTier(
            os.fspath(config.cache_dir), int(config.cache_dir_gb * 1e9), facts, worker.cache, worker.spec
        )

    def _usable_models(self) -> list[list[Any]]:
        """Describes the models whose rows serve this one: itself, then itself in float32 and under earlier keys."""
        identity, dtype = self._identity, self._worker.model.dtype
        digests = {dtype: identity.weights}
        if dtype != torch.float32:
            digests[torch.float32] = identity.weights_in_float32(self._float32_vectors, dtype)
        fewer = {name: value for name, value in identity.settings.items() if name not in LATER_SETTINGS}
        return [
            [settings, weights, str(computed), self._worker.long_rope]
            for settings in (identity.settings, fewer)
            for computed, weights in digests.items()
        ]

    def restore(self, request: Request) -> None:
        """Continues a request that has just started with what the disk tier has of its prompt."""
        while self.disk is not None and request.prefix is not None:
            match, matched = self.disk.match(request.reusable)
            if not request.output:
                request.matched_tokens = max(request.matched_tokens, matched)
            if match.length < request.computed + MIN_SHARED:
                return
            worker, key = self._worker, request.prefix.id
            self.make_room(worker.capacity.blocks_for(match.length - request.computed) + 1)
            try:
                loaded = self.disk.load(match, worker.sequences[key])
            except MemoryError as error:
                return logger.warning("A cached prefix is not loaded, and its prompt is read again: %s", error)
            if loaded is not None:
                loaded.take_gpu_state(worker.sequences[key], request.computed)
                worker.sequences[key] = loaded
                self._scheduler.update(request, match.length, (match.length,) if loaded.recurrent else ())
                request.cached_tokens = request.cached_tokens if request.output else match.length
                request.was_on_disk = True

    def save(self, request: Request) -> None:
        """Starts writing what the disk tier lacks of a running request."""
        if self.disk is not None and request.prefix is not None and request.prefix.savable:
            self._apply()
            sequence = self._worker.sequences[request.prefix.id]
            if sequence.recurrent and sequence.length not in sequence.checkpoints:
                sequence = sequence.fork(gpu=False)
                sequence.save_checkpoint(rows=False)
            self.disk.save(request.tokens(0, request.computed), sequence)

    def make_room(self, blocks: int) -> None:
        """Waits for the disk tier if its writes hold blocks that have been evicted, and that a step may need."""
        if self.disk is not None and self.disk.busy and self._worker.cache.store.native.free_blocks() < blocks:
            self.disk.flush()

    def load_prefix(self, path: str, start_of: np.ndarray | None) -> np.ndarray:
        """Keeps a saved cache as a prefix, and returns its tokens. A part of one comes with its checkpoints."""
        worker, cache = self._worker, self._cache
        with Reader(path) as reader:
            file = ModelFile(reader)
            self._identity.check(reader)
            tokens, checkpoints = self._checked_tokens(file), []
            if start_of is not None:
                length = common_prefix(tokens, start_of)
                if worker.spec.recurrent_layers:
                    checkpoints = [at for at in file.checkpoints if at <= length]
                    length = length if length == file.position else max(checkpoints, default=0)
                if not len(tokens := tokens[:length]):
                    return tokens
            if len(tokens) > worker.capacity.max_model_len:
                raise reader.refusal(f"holds {len(tokens)} tokens, and max_model_len is {cache.capacity.max_model_len}")
            saved = SavedSequences(reader, worker.cache, worker.device, len(tokens), reblock=True)
            if (prefix := cache.open(Match(), len(tokens))) is None:
                raise MemoryError(
                    f"{path} needs {cache.capacity.blocks_for(len(tokens))} blocks, and running requests leave "
                    f"fewer of num_kvcache_blocks ({cache.capacity.host_blocks}); raise that, or load it later"
                )
            try:
                self._apply()
                self.make_room(len(prefix.blocks))
                file.load(saved, [worker.sequences[prefix.id]], worker.spec.recurrent_layers, worker.device)
                file.load_checkpoints(worker.sequences[prefix.id], checkpoints, worker.spec.recurrent_layers)
                worker.prepare_for_decoding(worker.sequences[prefix.id])
                cache.extend(prefix, tokens, checkpoints)
                prefix.is_document, prefix.savable = True, False  # other settings may have shaped it
            finally:
                cache.retire(prefix)
                self._apply()
        return tokens

    def save_prefix(self, path: str, tokens: np.ndarray, notes: Mapping[str, Any]) -> None:
        """Writes a document that is in the prefix cache, as a file that SparseCache can load too."""
        self._apply()
        worker, (match, _) = self._worker, self._cache.match(tokens)
        if match.key is None or not worker.sequences[match.key].length == match.length == len(tokens):
            raise RuntimeError("the document is not in the prefix cache; read it before saving it")
        info = CacheInfo(long_rope=worker.long_rope, token_ids=torch.from_numpy(tokens)[None], notes=notes)
        sequence = worker.sequences[match.key]
        model_file.save(path, worker.cache, [sequence], self._identity, info, cpu.TILE, checkpoints=True)

    def _checked_tokens(self, file: ModelFile) -> np.ndarray:
        reader, ids, worker = file.reader, file.info.token_ids, self._worker
        if ids is None or (worker.spec.recurrent_layers and ids.shape[1] < file.position):
            raise reader.refusal("does not name all its tokens; save the cache again with token_ids=")
        if file.count > 1 or reader.integers("0.padding", file.position):
            raise reader.refusal("has several sequences or padding, and a prefix needs one sequence with none")
        if file.info.position_offsets:
            raise reader.refusal("holds an image, so only SparseCache can continue it")
        if file.info.long_rope != worker.long_rope:
            side = "above" if file.info.long_rope else "at most"
            raise reader.refusal(
                f"has LongRoPE's other table, and needs a max_model_len {side} {worker.spec.rope_switch}"
            )
        return ids[0].numpy().astype(np.int32)
