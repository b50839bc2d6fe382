"""The chat page: the static files in the package, which load nothing from elsewhere."""

import functools
from pathlib import Path

from aiohttp import web

FOLDER = Path(__file__).with_name("static")
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
FILES = {"/" if x.suffix == ".html" else f"/static/{x.name}": x for x in sorted(FOLDER.iterdir()) if x.suffix in TYPES}
# Even if a model's text became markup, it could run no script and reach no other host.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def routes() -> list[web.RouteDef]:
    return [web.get(url, functools.partial(_send, path)) for url, path in FILES.items()]


async def _send(path: Path, request: web.Request) -> web.Response:
    return web.Response(body=path.read_bytes(), content_type=TYPES[path.suffix], charset="utf-8", headers=HEADERS)
