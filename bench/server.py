"""What the server costs: streaming beside the bare engine, its work on a cached prompt, and a restart.

python bench/server.py --text book.txt --tokens 4096                  # streaming on a CPU, with granite
python bench/server.py --text book.txt --random tiny                  # the server's own work at 128K, on a CPU
python bench/server.py --text book.txt --random llama-8b --device cuda
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import torch
from transformers import AutoTokenizer

from harness import K, Report, within_card
from server_rig import GRANITE, SHAPES, load, random_model, served
from sparse_kv.server.access import Access
from sparse_kv.server.apis.chat_completions import ChatReply
from sparse_kv.server.server import listen, serving
from sparse_kv.server.service import Service


def body(turns: list[str], count: int) -> bytes:
    """A chat whose answer is sampled, since greedy random weights may repeat a token that has no text."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    sampling = {"max_tokens": count, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    return json.dumps(
        {"messages": messages, "stream": True, "stream_options": {"include_usage": True}} | sampling
    ).encode()


def stream(url: str, data: bytes) -> dict[str, Any]:
    """The client. Returns when it sent the request, when each piece of the answer came, and the usage."""

    async def run() -> dict[str, Any]:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            while True:
                sent = time.monotonic()
                async with session.post(f"{url}/v1/chat/completions", data=data) as response:
                    if response.status != 503:
                        response.raise_for_status()
                        lines = [(time.monotonic(), line) async for line in response.content if b"{" in line]
                        break
                await asyncio.sleep(0.05)
        *chunks, (_, last) = ((at, json.loads(line[6:])) for at, line in lines)
        choices = [(at, chunk["choices"][0]) for at, chunk in chunks[1:]]
        times = [at for at, choice in choices if choice["delta"] or choice["finish_reason"]]
        return {"sent": sent, "times": times, "cached": last["usage"]["prompt_tokens_details"]["cached_tokens"]}

    return asyncio.run(run())


def bare(service: Service, data: bytes) -> list[float]:
    """When each token of the same request came from the engine alone."""
    engine, times = service.engine, []
    engine.add(service.prepare(ChatReply, data)[0][0])
    while engine.has_work:
        times += [time.monotonic() for output in engine.step() if output.token_ids]
    return times


def streaming(service: Service, call: Callable[..., Any], document: str, count: int, turns: int) -> dict[str, Any]:
    data, pairs = body([document], count), []
    for _ in range(turns):
        alone, streamed = bare(service, data), call(stream, data)["times"]
        pairs.append([(count - 1) / (times[-1] - times[0]) for times in (alone, streamed)])
    ratios = [ours / engine for engine, ours in pairs]
    engine, ours = (statistics.median(column) for column in zip(*pairs, strict=True))
    spread = {"ratio": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
    return {"engine_tokens_per_s": engine, "streamed_tokens_per_s": ours, **spread, "chunks": len(streamed)}


def own_work(service: Service, call: Callable[..., Any], chats: list[list[str]]) -> dict[str, Any]:
    """The time from the client's first byte to the start of the model."""
    starts, times = [], []
    execute = service.engine.executor.execute
    with mock.patch.object(
        service.engine.executor, "execute", lambda x: (starts.append(time.monotonic()), execute(x))[1]
    ):
        for turns in chats:
            starts.clear()
            reply = call(stream, body(turns, 1))
            times.append(1e3 * (starts[0] - reply["sent"]))
    return {"median_ms": statistics.median(times), "highest_ms": max(times), "cached": reply["cached"]}


def serve(listener: socket.socket, fields: dict[str, Any]) -> None:
    with serving(listener, Access(), lambda: load(fields)) as service:
        service.engine_loop.run()


def restart(fields: dict[str, Any], turns: list[str]) -> dict[str, Any]:
    """The time from a new process to its first token."""
    with listen("127.0.0.1", 0) as listener:
        process = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, fields))
        start = time.monotonic()
        process.start()
        try:
            reply = stream(f"http://127.0.0.1:{listener.getsockname()[1]}", body(turns, 1))
        finally:
            process.kill()
            process.join()
    ready, first = reply["sent"] - start, reply["times"][0] - start
    return {"ready_s": ready, "then_first_token_s": first - ready, "total_s": first, "cached": reply["cached"]}


def main(args: argparse.Namespace, folder: Path) -> None:
    report = Report(args.output, "server")
    fields = {"name": args.model, "device": args.device, "threads": args.threads}
    fields |= {"cache_dir": str(folder / "cache"), "max_model_len": args.tokens + K}
    fields |= random_model(folder / "model", args.random, args.model) if args.random else {}
    fields |= within_card() if args.device != "cpu" else {}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8")[: 8 * args.tokens], add_special_tokens=False)
    if len(ids) < args.tokens:
        raise SystemExit(f"{args.text} has {len(ids):,} tokens, and needs {args.tokens:,}")
    document = tokenizer.decode(ids[: args.tokens])
    questions = [f"What does part {number} of the text say, and why does it matter?" for number in range(args.turns)]

    with served(lambda: load(fields)) as (service, call):
        cold = call(stream, body([document], 8))
        report.add(what="first reading", tokens=args.tokens, first_token_s=cold["times"][0] - cold["sent"])
        report.add(what="a new turn", **own_work(service, call, [[document, "I see.", each] for each in questions]))
        report.add(what="a new ending", **own_work(service, call, [[f"{document}\n\n{each}"] for each in questions]))
        report.add(what="streaming", **streaming(service, call, document, args.new_tokens, args.turns))
        closing = time.monotonic()
    report.add(what="shutdown", seconds=time.monotonic() - closing)
    del service, call
    gc.collect()
    torch.cuda.empty_cache()  # the next process needs the room
    report.add(what="restart", **restart(fields, [document, "I see.", "And after a restart?"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="real text of at least --tokens tokens")
    parser.add_argument("--model", default=GRANITE, help="with --random, only its tokenizer is used")
    parser.add_argument("--random", choices=SHAPES, help="random weights of this shape")
    parser.add_argument("--tokens", type=int, default=128 * K)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("-o", "--output", type=Path, default=Path("bench-results"))
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
