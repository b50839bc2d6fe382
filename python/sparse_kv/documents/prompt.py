"""A model's chat template as tokens, around users' own text."""

import dataclasses
from typing import Any

from sparse_kv.chat.budget import ReasoningBudget
from sparse_kv.chat.parser import AnswerParser
from sparse_kv.chat.template import DOCUMENT, Template
from sparse_kv.chat.tokens import SURROGATE, Encoder
from sparse_kv.core.defaults import INSTRUCTION
from sparse_kv.documents.text import normalized


class DocumentPrompt:
    """Words a document and its questions as a chat. Users' own text never becomes one of the template's tokens."""

    def __init__(self, tokenizer: Any, system: str | None = None, instruction: str = INSTRUCTION) -> None:
        """`instruction` follows each question. Without one, a question stands as it was given."""
        self.tokenizer, self.system, self._instruction = tokenizer, system and normalized(system).strip(), instruction
        self.is_dated = "strftime_now" in str(tokenizer.chat_template)  # so `before` differs from day to day
        fast = tokenizer.chat_template or hasattr(tokenizer, "backend_tokenizer")
        self._encoder = Encoder(tokenizer) if fast else None
        self._template = Template(tokenizer, self._encoder, None) if self._encoder and tokenizer.chat_template else None
        if self._template is None:
            self.before = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
            self.before += self.encode(f"{self.system}\n\n") if self.system else []
            self.after = tokenizer.encode("\nAnswer:", add_special_tokens=False)
        elif self.system:
            before, between, self.after = self._around("system", "user")
            self.before = before + self.encode(self.system) + between
        else:
            self.before, self.after = self._around("user")

    def _around(self, *roles: str) -> list[list[int]]:
        """The template's tokens before, between and after messages."""
        assert self._template is not None
        messages = [{"role": role, "content": DOCUMENT} for role in roles]
        parts = self._template.render(messages, {}, {"enable_thinking": False}, False).split(DOCUMENT)
        if len(parts) != len(roles) + 1:
            raise ValueError("the model's chat template does not hold each message exactly once")
        return [self.tokenizer.encode(part, add_special_tokens=False) for part in parts]

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenizes a user's text. Far past `limit` tokens it gives up, with a ContextLengthError."""
        if SURROGATE.search(text):  # what Python makes of bytes that the locale cannot decode
            raise ValueError(f"the text {text[:60]!a} is not valid in this terminal's encoding")
        if self._encoder is None:  # such a tokenizer can keep only its special tokens out of text
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return self._encoder.encode(self._encoder.escape(text), limit).tolist()

    def document(self, text: str, limit: int | None = None) -> list[int]:
        return self.before + self.encode(text.strip(), limit)

    def question(self, text: str) -> list[int]:
        """The tokens of a first question, which end the message that the document began."""
        return self.encode(f"\n\n{self._worded(text)}") + self.after

    def follow_up(self, text: str) -> list[int]:
        """The tokens that end an answer, and ask the next question."""
        if self._template is None:
            return self.question(text)
        *_, between, after = self._around("user", "assistant", "user")
        return between + self.encode(self._worded(text)) + after

    def answer_parser(
        self, reasoning_tokens: int, vocab_size: int
    ) -> tuple[AnswerParser | None, ReasoningBudget | None]:
        """A parser for one answer, unless the model has no template, and a limit to its reasoning, if it can reason."""
        if self._template is None or self._encoder is None:
            return None, None
        template, decode = self._template, self.tokenizer.decode
        opened, may_open = template.reasoning_after(decode(self.after)) if template.ends_reasoning else (False, False)
        format = template.format if template.ends_reasoning else dataclasses.replace(template.format, reasoning=None)
        model = format, self._encoder
        parser = AnswerParser(*model, {}, parallel=False, in_reasoning=opened, lead=format.lead)
        if not (opened or may_open):
            return parser, None
        return parser, ReasoningBudget(reasoning_tokens, *model, decode, vocab_size, in_reasoning=opened)

    def _worded(self, question: str) -> str:
        question = normalized(question).strip()
        return f"Question: {question} {self._instruction}" if self._instruction else question
