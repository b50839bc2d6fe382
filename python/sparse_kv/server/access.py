"""Who may use the server: the Host and Origin checks, CORS and the API key."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiohttp import web

from sparse_kv.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    """The key that clients must send, and the host names and web origins that are let in. "*" lets in any."""

    api_key: str | None = field(default=None, repr=False)
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def check_site(self, request: web.Request) -> None:
        """Refuses other sites' pages: those that name their origin, and those whose host name was pointed here."""
        if not self._knows_host(host := request.headers.get("Host", "localhost")):
            raise ApiError(403, "the Host header is not a name of this server; permit it with --allow-host")
        is_own = request.headers.get("Origin") in (None, f"http://{host}", f"https://{host}")
        if not (is_own or self._knows_origin(request)):
            raise ApiError(403, "web pages may not use this server; permit this one with --allow-origin")

    def check_key(self, request: web.Request) -> None:
        if self.api_key is None:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")
        if not any(hmac.compare_digest(_digest(key), _digest(self.api_key)) for key in given):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if not self._knows_origin(request):
            return
        response.headers.update({"Access-Control-Allow-Origin": request.headers["Origin"], "Vary": "Origin"})
        if request.method == "OPTIONS":
            response.headers["Access-Control-Allow-Methods"] = "GET, POST"
            response.headers["Access-Control-Allow-Headers"] = request.headers.get("Access-Control-Request-Headers", "")

    def _knows_origin(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and (origin in self.origins or "*" in self.origins)

    def _knows_host(self, header: str) -> bool:
        name = (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()
        try:
            ipaddress.ip_address(name)  # unlike a name, an address cannot be pointed here by its owner
        except ValueError:
            return name == "localhost" or any(host.lower() in (name, "*") for host in self.hosts)
        return True


def _digest(key: str) -> bytes:
    """Hashes a key, so that a comparison's time does not tell its length either."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
