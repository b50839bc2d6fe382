"""sparse-kv serve."""

import logging
import os
import signal
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sparse_kv.cli import options
from sparse_kv.cli.output import quiet_libraries

logger = logging.getLogger("sparse_kv")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@options.model_argument
@options.engine_flags(
    *options.LOADING,
    "quantize",
    *options.STORAGE,
    "cache_dir",
    "cache_dir_gb",
    "prefill",
    *options.DECODING,
    "chat_template",
    "reasoning_budget",
    saved=True,
)
def serve(
    model_name: options.SavedModelName = None,
    load: Annotated[list[str] | None, Option(help="An index, which clients get as a model of its own name.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in the APIs. It can be repeated.", show_default="--model")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="SPARSE_KV_API_KEY", help="The key that clients must send.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="Another name by which clients reach this machine.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web origin that may use the server (CORS).")] = None,
    **flags: Any,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    for path in (paths := load or []):
        os.stat(path)
    if len(documents := {Path(path).stem: path for path in paths}) < len(paths):
        raise ValueError("--load has two files of one name, and clients choose by the name; rename one")
    for served in (names := list(dict.fromkeys(served_model_name or ()))):
        if not served.strip() or served in documents:
            raise ValueError(f"--served-model-name is {served!r}, and needs a name that no index in --load has")

    from sparse_kv.chat.template import read_template
    from sparse_kv.documents.index import Index, with_saved_flags
    from sparse_kv.engine.engine import Engine
    from sparse_kv.engine.model import Model
    from sparse_kv.server.access import Access
    from sparse_kv.server.connections import raise_file_limit
    from sparse_kv.server.server import listen, serving

    quiet_libraries()
    if "chat_template" in flags:
        read_template(flags["chat_template"])  # before the model loads
    indexes = [Index.finished(path) for path in paths]
    name, flags = with_saved_flags(next(iter(indexes), None), model_name, flags)
    if api_key is not None and not api_key.strip():
        raise ValueError("--api-key is empty; give a key, or leave the option out")
    access = Access(api_key, [host, *(allow_host or ())], [origin.rstrip("/") for origin in allow_origin or ()])
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logger.setLevel(logging.INFO)

    def start() -> Engine:
        return Engine(Model(name, **flags))

    raise_file_limit()
    with listen(host, port) as listener, serving(listener, access, start, documents, names) as service:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: service.engine_loop.stop())
        service.engine_loop.run()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        logger.info(
            "Shutting down%s", ", and saving the cache; a second signal skips that" if "cache_dir" in flags else ""
        )
