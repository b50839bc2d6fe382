"""The routes, and what every request passes through on its way to one."""

import functools
import logging
from collections.abc import Awaitable, Callable

from aiohttp import web

from sparse_kv.server.access import Access
from sparse_kv.server.apis.chat_completions import ChatReply
from sparse_kv.server.apis.completions import CompletionReply
from sparse_kv.server.apis.messages import MessagesReply
from sparse_kv.server.apis.responses import ResponsesReply
from sparse_kv.server.errors import ApiError, as_api_error
from sparse_kv.server.service import MAX_BODY_BYTES, Service

logger = logging.getLogger("sparse_kv")
ROUTES: dict[str, tuple[str, Callable[[Service, web.Request], Awaitable[web.StreamResponse]]]] = {
    "/health": ("GET", Service.health),
    "/metrics": ("GET", Service.metrics),
    "/v1/models": ("GET", Service.models),
    "/v1/chat/completions": ("POST", functools.partial(Service.generate, reply_type=ChatReply)),
    "/v1/completions": ("POST", functools.partial(Service.generate, reply_type=CompletionReply)),
    "/v1/responses": ("POST", functools.partial(Service.generate, reply_type=ResponsesReply)),
    "/v1/messages": ("POST", functools.partial(Service.generate, reply_type=MessagesReply)),
    "/v1/messages/count_tokens": ("POST", Service.count_tokens),
}


class App:
    """Checks who is asking, finds the endpoint, and words any error as the client's API does."""

    def __init__(self, access: Access) -> None:
        self.service: Service | None = None  # set once the model is loaded
        self._access = access
        self.web = web.Application(client_max_size=MAX_BODY_BYTES)
        self.web.router.add_route("*", "/{path:.*}", self._handle)
        self.web.on_response_prepare.append(access.add_cors_headers)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        try:
            return await self._route(request)
        except Exception as caught:
            error = as_api_error(caught)
        if request.path != "/health":  # the message stays out of the log, since it may quote the prompt
            logger.info("%s %.80r: %d %s", request.method, request.path, error.status, error.code or "")
        anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        headers = {"Retry-After": "1"} if error.status in (429, 503) else None
        return web.json_response(
            error.anthropic() if anthropic else error.openai(), status=error.status, headers=headers
        )

    async def _route(self, request: web.Request) -> web.StreamResponse:
        self._access.check_site(request)
        if request.method == "OPTIONS":  # a browser's preflight, which carries no key
            return web.Response(status=204)
        if request.path != "/health":
            self._access.check_key(request)
        if request.path not in ROUTES:
            raise ApiError(404, f"there is no such path; this server has {', '.join(ROUTES)}")
        method, endpoint = ROUTES[request.path]
        if request.method.replace("HEAD", "GET") != method:
            raise ApiError(405, f"{request.path} takes {method}")
        if self.service is None:
            raise ApiError(503, "the model is loading; try again shortly")
        return await endpoint(self.service, request)
