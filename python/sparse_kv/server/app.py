"""The routes, and what every request passes through on its way to one."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from sparse_kv.server import page
from sparse_kv.server.access import Access
from sparse_kv.server.apis.chat_completions import ChatReply
from sparse_kv.server.apis.completions import CompletionReply
from sparse_kv.server.apis.messages import MessagesReply
from sparse_kv.server.apis.responses import ResponsesReply
from sparse_kv.server.connections import MAX_BODY_BYTES, Connections
from sparse_kv.server.errors import ApiError, as_api_error
from sparse_kv.server.service import Service

logger = logging.getLogger("sparse_kv")
Endpoint = Callable[..., Awaitable[web.StreamResponse]]  # a method of Service, which for a POST also gets the body


class App:
    """Routes requests to the service, checks who is asking, and words any error as the client's API does."""

    def __init__(self, access: Access) -> None:
        self.service: Service | None = None  # set once the model is loaded
        self._access, self.connections = access, Connections()
        self.web = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._word_errors, self._admit])
        self.web.on_response_prepare.append(access.add_cors_headers)
        self.web.add_routes(page.routes())
        self._add(web.get, "/health", Service.health)
        self._add(web.get, "/metrics", Service.metrics)
        self._add(web.get, "/v1/models", Service.models)
        self._add(web.get, "/v1/models/{id:.+}", Service.model)
        self._add(web.post, "/tokenize", Service.tokenize)
        self._add(web.post, "/detokenize", Service.detokenize)
        self._add(web.post, "/v1/chat/completions", Service.generate, ChatReply)
        self._add(web.post, "/v1/completions", Service.generate, CompletionReply)
        self._add(web.post, "/v1/responses", Service.generate, ResponsesReply)
        self._add(web.post, "/v1/messages", Service.generate, MessagesReply)
        self._add(web.post, "/v1/messages/count_tokens", Service.count_tokens)

    def _add(self, route: Callable[..., web.RouteDef], path: str, endpoint: Endpoint, *args: Any) -> None:
        async def handle(request: web.Request) -> web.StreamResponse:
            if self.service is None:
                raise ApiError(503, "the model is loading; try again shortly")
            body = [await self.connections.read_body(request)] if request.method == "POST" else []
            with self.connections.answering(request):
                return await endpoint(self.service, request, *body, *args)

        self.web.add_routes([route(path, handle)])

    @web.middleware
    async def _word_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPNotFound:
            paths = ", ".join(
                resource.canonical for resource in self.web.router.resources() if "static" not in resource.canonical
            )
            error = ApiError(404, f"there is no such path; this server has {paths}")
        except web.HTTPMethodNotAllowed as caught:
            error = ApiError(405, f"{request.path} takes {' or '.join(sorted(caught.allowed_methods))}")
        except Exception as caught:
            error = as_api_error(caught)
        if request.path != "/health":  # only a message about one field is sure not to quote the prompt
            cause = repr(error.message[:300]) if error.param else error.code or ""
            logger.info("%s %.80r: %d %s", request.method, request.path, error.status, cause)
        anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        body = error.anthropic() if anthropic else error.openai()
        headers = {"Retry-After": "1"} if error.status in (429, 503) else None
        return web.json_response(body, status=error.status, headers=headers)

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._access.check_site(request)
        if request.method == "OPTIONS":  # a browser's preflight, which carries no key
            return web.Response(status=204)
        if request.path != "/health" and request.path not in page.FILES:  # the page asks its user for the key
            self._access.check_key(request)
        return await handler(request)
