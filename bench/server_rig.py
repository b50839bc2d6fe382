"""What the server's benchmarks share: a server in this process, and its clients in another."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, logging

from harness import llama_8b_config
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model
from sparse_kv.server.access import Access
from sparse_kv.server.server import listen, serving
from sparse_kv.server.service import Service

GRANITE = "ibm-granite/granite-4.0-350m"
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.15}
SHAPES = {"llama-8b": {}, "tiny": TINY | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}}


def random_model(folder: Path, shape: str, tokenizer_name: str) -> dict[str, Any]:
    """Writes a model without weights beside a real tokenizer, and returns the arguments of Model that load it."""
    tokenizer, config = AutoTokenizer.from_pretrained(tokenizer_name), llama_8b_config()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config.update(SHAPES[shape] | tokens | {"dtype": "bfloat16"})
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"name": str(folder), "load_format": "dummy"}


def load(fields: dict[str, Any]) -> Engine:
    logging.disable_progress_bar()
    torch.manual_seed(0)  # the same random weights after a restart
    return Engine(Model(**fields))


@contextlib.contextmanager
def served(
    start: Callable[[], Engine], indexes: dict[str, str] | None = None
) -> Iterator[tuple[Service, Callable[..., Any]]]:
    """Yields the service, and a function that runs `client(url, *args)` in another process while the engine steps."""
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        listen("127.0.0.1", 0) as listener,
    ):
        clients.submit(int)  # starts the process while the model loads
        with serving(listener, Access(), start, indexes) as service:

            def call(client: Callable[..., Any], *args: Any) -> Any:
                future = clients.submit(client, f"http://127.0.0.1:{listener.getsockname()[1]}", *args)
                future.add_done_callback(lambda _: service.engine_loop.stop())
                service.engine_loop.run()
                return future.result()

            yield service, call
