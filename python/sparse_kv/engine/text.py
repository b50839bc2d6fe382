"""Between users' text and token ids."""

from pathlib import Path
from typing import Any

import torch
import transformers

from sparse_kv.core import checks
from sparse_kv.engine.config import Config
from sparse_kv.engine.request import Request

TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")


class Text:
    """A folder without a tokenizer serves token ids only."""

    def __init__(self, config: Config) -> None:
        folder, self._vocabulary = Path(config.model), config.text_config.vocab_size
        present = not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(config.model) if present else None
        self.ends = [config.eos] if config.eos >= 0 else self._ends(config)

    def encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self.require_tokenizer("prompt is text")
            try:
                prompt.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"prompt is not valid Unicode: {error}") from None
            prompt = self.tokenizer.encode(prompt, verbose=False)
        elif hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, list | tuple | range):
            raise TypeError(f"prompt is a {type(prompt).__name__}, and needs a string or a list of token ids")
        if not prompt:
            raise ValueError("prompt is empty, and needs at least one token")
        return [checks.integer("a token id of the prompt", token, 0, self._vocabulary - 1) for token in prompt]

    def require_tokenizer(self, why: str) -> None:
        if self.tokenizer is None:
            raise ValueError(f"{why}, and the model's folder has no tokenizer")

    def finished(self, request: Request) -> bool:
        if len(request.tokens) - request.prompt_length == request.params.max_tokens or self._at_end(request):
            return True
        if not (stops := request.params.stops):
            return False
        # A token is at least a byte, and the first few may decode otherwise without those before them.
        reach = max(len(stop.encode(errors="replace")) for stop in stops) + 4
        tail = self.tokenizer.decode(request.tokens[max(request.prompt_length, len(request.tokens) - reach) :].tolist())
        return any(stop in tail and stop in self.tokenizer.decode(request.completion) for stop in stops)

    def of(self, request: Request) -> str:
        """Without the token or the string that ended it."""
        if self.tokenizer is None:
            return ""
        text = self.tokenizer.decode(request.completion[: -1 if self._at_end(request) else None])
        return text[: min((text.index(stop) for stop in request.params.stops if stop in text), default=None)]

    def _at_end(self, request: Request) -> bool:
        return not request.params.ignore_eos and request.tokens[-1] in self.ends

    def _ends(self, config: Config) -> list[int]:
        """Chat models often have several."""
        try:
            generation = transformers.GenerationConfig.from_pretrained(config.model)
        except OSError:
            generation = config.text_config
        found = [getattr(source, "eos_token_id", None) for source in (self.tokenizer, generation)]
        return [token for ids in found if ids is not None for token in torch.tensor(ids).view(-1).tolist()]
