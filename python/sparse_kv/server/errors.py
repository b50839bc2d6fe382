"""A refused or failed request, and how each API words it."""

import logging
from typing import Any

logger = logging.getLogger("sparse_kv")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """An error for the client. `param` names the field at fault, and `code` is OpenAI's name for the error."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    def openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}


class PromptTooLong(ApiError):
    """A prompt past the context limit. Clients match these words, and then shorten the conversation."""

    def __init__(self, tokens: int, limit: int) -> None:
        message = (
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens} "
            "tokens. Please reduce the length of the messages."
        )
        super().__init__(400, message, code="context_length_exceeded")
        self.tokens, self.limit = tokens, limit

    def anthropic(self) -> dict[str, Any]:
        return ApiError(400, f"prompt is too long: {self.tokens} tokens > {self.limit} maximum").anthropic()


class TooMuch(ApiError):
    """A body past a limit other than its tokens. It has a long prompt's code and words, so that clients compact."""

    def __init__(self, cause: str) -> None:
        super().__init__(400, f"prompt is too long: {cause}; send less", code="context_length_exceeded")


def as_api_error(error: Exception) -> ApiError:
    """Returns an ApiError as it is. Any other error is a fault of ours, which is logged and becomes a 500."""
    if isinstance(error, ApiError):
        return error
    logger.error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has the details")
