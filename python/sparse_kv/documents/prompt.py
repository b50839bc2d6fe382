"""A model's chat template as tokens, around users' own text."""

from typing import Any

from sparse_kv.chat.tokens import SURROGATE, Encoder
from sparse_kv.documents.text import composed

MARKER = "MESSAGE-GOES-HERE"


class DocumentPrompt:
    """Words a document and its questions as a chat. Users' own text never becomes one of the template's tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._encoder = Encoder(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        if tokenizer.chat_template:
            self.before, self.after = self._around("user")
        else:
            self.before = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
            self.after = tokenizer.encode("\nAnswer:", add_special_tokens=False)

    def _around(self, *roles: str) -> list[list[int]]:
        """The template's tokens before, between and after messages."""
        messages = [{"role": role, "content": MARKER} for role in roles]
        whole = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        if whole.count(MARKER) != len(roles):
            raise ValueError("the model's chat template does not hold each message exactly once")
        return [self.tokenizer.encode(part, add_special_tokens=False) for part in whole.split(MARKER)]

    def encode(self, text: str) -> list[int]:
        if SURROGATE.search(text):  # what Python makes of bytes that the locale cannot decode
            raise ValueError(f"the text {text[:60]!a} is not valid in this terminal's encoding")
        if self._encoder is None:  # such a tokenizer can keep only its special tokens out of text
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return self._encoder.encode(self._encoder.escape(text)).tolist()

    def document(self, text: str) -> list[int]:
        return self.before + self.encode(text.strip())

    def question(self, text: str) -> list[int]:
        """The tokens of a first question, which end the message that the document began."""
        return self.encode(f"\n\n{_worded(text)}") + self.after

    def follow_up(self, text: str) -> list[int]:
        """The tokens that end an answer, and ask the next question."""
        if not self.tokenizer.chat_template:
            return self.question(text)
        *_, between, after = self._around("user", "assistant", "user")
        return between + self.encode(_worded(text)) + after


def _worded(question: str) -> str:
    """Adds a reminder to a question. Small models answer from a long document only with one."""
    return f"Question: {composed(question).strip()} Answer from the document."
