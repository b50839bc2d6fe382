"""The reference: the unmodified transformers model, with its own cache and dense attention."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.cache_utils import DynamicCache, DynamicLayer

from sparse_kv.documents.model import DocumentModel
from sparse_kv.engine.tokenizer import eos_token_ids
from sparse_kv.evaluation.trials import Exchange, Predictions, Response
from sparse_kv.models.forward import chunk_edges, logits
from sparse_kv.models.gguf.locate import is_gguf
from sparse_kv.models.loader import auto_class
from sparse_kv.models.quantization import is_quantized

# Tokens in a pass that needs a mask, and exchanges that share a cache.
CHUNK, GROUP = 1024, 256
# cuDNN is the quickest on one long pass, and plans anew for each length, which short passes cannot afford.
SHORT_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LONG_KERNELS = [SDPBackend.CUDNN_ATTENTION, *SHORT_KERNELS]
# A GPU keeps the cache if it has room for this many: the document's, a fork of it, and a pass's activations.
CACHE_COPIES = 3.5
WRITING_TEMPERATURE = 0.8  # small models loop when greedy


def load_stock(model: DocumentModel) -> Any:
    """Loads a model as transformers would, in the dtype that the engine computes in."""
    if is_gguf(model.name) or is_quantized(model.name, model.config):  # transformers would need its library
        weights = model.weights
    else:
        dtype = torch.float32 if model.dtype == "auto" and model.device.type == "cpu" else model.dtype
        how = {"config": copy.deepcopy(model.config), "dtype": dtype, "device_map": {"": model.device}}
        weights = auto_class(model.config).from_pretrained(model.name, **how)
    capped = getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    weights.set_attn_implementation("sdpa" if weights._supports_sdpa and not capped else "eager")
    return weights.eval()


class OffloadedCache(DynamicCache):
    """transformers' cache in host memory. Its 5.17 can fetch a layer before that has been written, so this waits."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config, offloading=True)

    def update(self, key_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        torch.cuda.synchronize(key_states.device)
        return super().update(key_states, *args, **kwargs)


class Branches:
    """Continuations of a cached context. They lie end to end in a fork of its cache, and a mask keeps them apart."""

    def __init__(self, weights: Any, cache: DynamicCache, length: int, count: int) -> None:
        self._weights, self._shared, self._masked = weights, length, count > 1
        self._cache = copy.copy(cache)
        # An attention layer replaces its tensors at each pass, and a recurrent one writes into them.
        self._cache.layers = [copy.copy(x) if isinstance(x, DynamicLayer) else copy.deepcopy(x) for x in cache.layers]
        self._owners = torch.empty(0, dtype=torch.int64, device=weights.device)  # of the tokens after the context
        self._lengths = Counter[int]()

    def feed(self, parts: Mapping[int, Sequence[int]], keep: Mapping[int, int] | None = None) -> Iterator[torch.Tensor]:
        """Appends tokens to branches. Yields, in pieces, the logits of each one's last tokens: `keep`, or one."""
        rows = []
        for branch, tokens in parts.items():
            start, first_kept = self._shared + self._lengths[branch], len(tokens) - (keep[branch] if keep else 1)
            rows += [(token, branch, start + i, i >= first_kept) for i, token in enumerate(tokens)]
            self._lengths[branch] += len(tokens)
        for chunk in torch.tensor(rows, device=self._weights.device).split(CHUNK):
            ids, owners, positions, kept = chunk.T.contiguous()
            inputs = {"position_ids": positions[None], "attention_mask": self._mask(owners) if self._masked else None}
            with sdpa_kernel(SHORT_KERNELS):
                scores = logits(self._weights, self._cache, ids[None], kept.nonzero()[:, 0], **inputs)
            yield scores[0]

    def _mask(self, owners: torch.Tensor) -> torch.Tensor:
        """Lets new tokens see the context, and their own branch up to themselves."""
        before, self._owners = len(self._owners), torch.cat([self._owners, owners])
        mask = owners.new_zeros(len(owners), self._shared + len(self._owners), dtype=self._weights.dtype)
        mask[:, self._shared :].masked_fill_(~(owners[:, None] == self._owners).tril(before), -torch.inf)
        return mask[None, None]


class Reference:
    """Reads a context once, and responds to exchanges that follow it."""

    def __init__(self, model: DocumentModel, kernels: list[SDPBackend] = LONG_KERNELS) -> None:
        """`kernels` are those that may read the context, in order of preference."""
        self._model, self._kernels, self.weights = model, kernels, load_stock(model)
        self._ends = set(eos_token_ids(model.chat.tokenizer, self.weights.generation_config))
        self._cache, self._length = DynamicCache(config=self.weights.config), 0
        # A mask cannot keep branches apart in a recurrent state, a window, or a table that follows the last position.
        full = all(type(layer) is DynamicLayer for layer in self._cache.layers)
        plain = self.weights.config._attn_implementation == "sdpa" and not model.spec.rope_reads_positions
        self._takes_masks = full and plain

    def read(self, ids: list[int]) -> None:
        """Reads a context, in one pass where that needs no mask and fits."""
        model, self._length = self._model, len(ids)
        self._cache.layers = []
        offloading = self._lacks_room(len(ids))
        self._cache = (OffloadedCache if offloading else DynamicCache)(config=self.weights.config)
        whole = self._takes_masks and not offloading
        edges = [0, len(ids)] if whole else chunk_edges(0, len(ids), torch.device("cpu"), model.spec)
        for begin, end in itertools.pairwise(edges):
            with sdpa_kernel(self._kernels if whole else SHORT_KERNELS, set_priority=True):
                logits(self.weights, self._cache, model.tensor(ids[begin:end]), 1)

    def respond(self, exchanges: Sequence[Exchange]) -> list[Response]:
        size, responses = GROUP if self._takes_masks else 1, list[Response]()
        for first in range(0, len(exchanges), size):
            group = exchanges[first : first + size]
            responses += map(Response, self._answers(group), self._predictions(group))
        return responses

    def write(self, prompt: list[int], count: int, seed: int) -> list[int]:
        """Samples tokens after a prompt, none of them special."""
        branches, random, tokens = self._branches(1), torch.Generator().manual_seed(seed), list[int]()
        special = torch.tensor(self._model.chat.tokenizer.all_special_ids)
        for _ in range(count):
            (scores,) = torch.cat([*branches.feed({0: tokens[-1:] or prompt})]).float().cpu()
            weights = (scores.index_fill(0, special, -torch.inf) / WRITING_TEMPERATURE).softmax(0)
            tokens.append(int(torch.multinomial(weights, 1, generator=random)))
        return tokens

    def _answers(self, exchanges: Sequence[Exchange]) -> list[list[int]]:
        branches, answers = self._branches(len(exchanges)), [list[int]() for _ in exchanges]
        parts = {i: exchange.prompt for i, exchange in enumerate(exchanges) if exchange.answer_tokens}
        while parts:
            chosen = torch.cat([scores.argmax(-1) for scores in branches.feed(parts)]).tolist()
            parts = {i: [token] for i, token in zip(parts, chosen, strict=True) if token not in self._ends}
            for i, token in parts.items():
                answers[i] += token
            parts = {i: token for i, token in parts.items() if len(answers[i]) < exchanges[i].answer_tokens}
        return answers

    def _predictions(self, exchanges: Sequence[Exchange]) -> list[Predictions]:
        parts = {i: exchange.prompt + exchange.forced[:-1] for i, exchange in enumerate(exchanges)}
        counts = [len(exchange.forced) - 1 for exchange in exchanges]
        pieces = map(Predictions.of, self._branches(len(exchanges)).feed(parts, dict(enumerate(counts))))
        ids, logprobs = (torch.cat(each).split(counts) for each in zip(*pieces, strict=True))
        return list(map(Predictions, ids, logprobs))

    def _branches(self, count: int) -> Branches:
        return Branches(self.weights, self._cache, self._length, count)

    def _lacks_room(self, tokens: int) -> bool:
        """Whether a GPU must leave the cache in host memory."""
        if self._model.device.type != "cuda":
            return False
        shape = self._model.spec.shape
        size = 2 * shape.layers * shape.kv_heads * shape.head_dim * self.weights.dtype.itemsize * tokens
        torch.cuda.empty_cache()
        return CACHE_COPIES * size > torch.cuda.mem_get_info(self._model.device)[0]
