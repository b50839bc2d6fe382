"""sparse-kv serve."""

import logging
import signal
from typing import Annotated

from typer import Option

from sparse_kv.cli import options
from sparse_kv.core.options import EXTEND_TOKENS, SPECULATIVE_TOKENS
from sparse_kv.documents.model import DEFAULT_MODEL, engine_fields
from sparse_kv.engine.config import Config
from sparse_kv.engine.engine import Engine

logger = logging.getLogger("sparse_kv")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    model_name: options.ModelName = DEFAULT_MODEL,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="SPARSE_KV_API_KEY", help="The key that clients must send.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="Another name by which clients reach this machine.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web origin that may use the server (CORS).")] = None,
    cache_dir: Annotated[str | None, Option(help="A folder that keeps what was read across restarts.")] = None,
    cache_dir_gb: Annotated[float, Option(help="The most that the folder may hold.")] = Config.cache_dir_gb,
    budget: Annotated[str, Option(help="Tokens attended per step: a number, auto or dense.")] = "auto",
    kv_type: options.KvType = "Q8_0",
    prefill: options.Prefill = "dense",
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    extend_tokens: options.ExtendTokens = EXTEND_TOKENS,
    speculative_tokens: options.SpeculativeTokens = SPECULATIVE_TOKENS,
    quantize: options.Quantize = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    from sparse_kv.server.access import Access  # here, so that the other commands start without the HTTP libraries
    from sparse_kv.server.server import listen, serving

    if api_key is not None and not api_key.strip():
        raise ValueError("--api-key is empty; give a key, or leave the option out")
    access = Access(api_key, [host, *(allow_host or ())], [origin.rstrip("/") for origin in allow_origin or ()])
    fields = engine_fields(
        budget=budget,
        kv_type=kv_type,
        prefill=prefill,
        device=device,
        threads=threads,
        dtype=dtype,
        quantize=quantize,
        extend_tokens=extend_tokens,
        speculative_tokens=speculative_tokens,
    )
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logger.setLevel(logging.INFO)

    def load() -> Engine:
        return Engine(Config(model_name, **fields, cache_dir=cache_dir, cache_dir_gb=cache_dir_gb))

    with listen(host, port) as listener, serving(listener, access, load) as service:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: service.engine_loop.stop())
        service.engine_loop.run()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        logger.info("Shutting down%s", ", and saving the cache; a second signal skips that" if cache_dir else "")
