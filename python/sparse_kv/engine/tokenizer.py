"""A model's end tokens, and turning users' prompts into token ids."""

from typing import Any

import numpy as np
import torch

from sparse_kv.core import checks


def eos_token_ids(*sources: Any) -> list[int]:
    """The end tokens that a tokenizer or a config names. Chat models often have several."""
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return [token for ids in found if ids is not None for token in torch.tensor(ids).view(-1).tolist()]


def require_tokenizer(tokenizer: Any, why: str) -> None:
    if tokenizer is None:
        raise ValueError(f"{why}, and the model's files have no tokenizer")


def encode(prompt: Any, tokenizer: Any, vocab_size: int) -> np.ndarray:
    """Checks a prompt of text or of token ids, and returns its own copy of the ids."""
    if isinstance(prompt, str):
        require_tokenizer(tokenizer, "prompt is text")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"prompt is not valid Unicode: {error}") from None
        has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)  # as from a chat template
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_bos, verbose=False)
    elif hasattr(prompt, "tolist") and not _is_ids(prompt):
        prompt = prompt.tolist()
    if not (_is_ids(prompt) or isinstance(prompt, list | tuple | range)):
        raise TypeError(f"prompt is a {type(prompt).__name__}, and needs a string or a list of token ids")
    if not len(prompt):
        raise ValueError("prompt is empty, and needs at least one token")
    ids = np.asarray(prompt) if _is_ids(prompt) or set(map(type, prompt)) == {int} else None
    if ids is None or ids.min() < 0 or ids.max() >= vocab_size:  # token by token, which names the first wrong one
        ids = np.array([checks.integer("a token id of the prompt", token, 0, vocab_size - 1) for token in prompt])
    return ids.astype(np.int32)


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, np.ndarray) and prompt.ndim == 1 and prompt.dtype.kind in "iu"
