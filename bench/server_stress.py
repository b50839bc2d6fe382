"""Many clients at once, some of which hang up or send malformed bodies. Each answer is compared to its run alone.

python bench/server_stress.py --kv-type FP32 --budget dense
python bench/server_stress.py --words 4000      # the defaults, with prompts long enough to be sparse
"""

import argparse
import asyncio
import collections
import copy
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

Question = tuple[str, dict[str, Any]]  # a path and a body
WORDS = ("the", "a", "of", "port", "key", "is", "set", "in", "file", "line", "test", "and", "to", "name", "7", "it.")
ODD_VALUES = (None, True, -1, 0, 2**70, 1e308, "", "x", "\0", [], [[]], [None], [{}], {}, {"type": "x"}, {"type": []})
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def questions(count: int, words: int, seed: int) -> list[Question]:
    """Requests to the four APIs. Their prompts are cut from a few documents, so that many share a prefix."""
    rng, made = random.Random(seed), []
    documents = [rng.choices(WORDS, k=words) for _ in range(count // 8 + 1)]
    for number in range(count):
        text = " ".join(rng.choice(documents)[: rng.randint(words // 2, words)] + rng.choices(WORDS, k=5))
        turns, limit = [{"role": "user", "content": [{"type": "text", "text": text}]}], rng.randint(1, 24)
        path, body = (
            ("/v1/completions", {"prompt": text, "max_tokens": limit, "stop": ["~~~"]}),
            ("/v1/chat/completions", {"messages": turns, "max_tokens": limit, "tools": TOOLS}),
            ("/v1/responses", {"input": turns, "max_output_tokens": limit, "text": {"format": {"type": "text"}}}),
            ("/v1/messages", {"messages": turns, "max_tokens": limit, "system": "Be brief."}),
        )[number % 4]
        made.append((path, body | {"model": "any", "temperature": 0, "top_p": 1, "seed": 0}))
    return made


def malformed(body: dict[str, Any], rng: random.Random) -> bytes:
    """The body cut short, or with one value, at any depth, replaced. Some of the latter are still valid."""
    if rng.random() < 0.25:
        data = json.dumps(body).encode()
        return data[: rng.randrange(len(data))]
    node = body = copy.deepcopy(body)
    key = rng.choice([name for name in body if not name.startswith("max_")])
    while node[key] and isinstance(node[key], dict | list) and rng.random() < 0.75:
        node = node[key]
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = rng.choice(ODD_VALUES)
    return json.dumps(body).encode()


def text_of(event: dict[str, Any]) -> str:
    """The answer's text in a whole reply, or in one event of a stream, of any of the APIs."""
    if event.get("error") or event.get("type") == "response.failed":
        raise RuntimeError(f"the server failed: {event}")
    for choice in event.get("choices", ()):
        return choice["text"] if "text" in choice else choice.get("delta", choice.get("message")).get("content") or ""
    if event.get("type") in ("response.output_text.delta", "content_block_delta"):
        return event["delta"] if isinstance(event["delta"], str) else event["delta"].get("text", "")
    parts = [part for item in event.get("output", [event]) for part in item.get("content", ())]
    return "".join(part.get("text", "") for part in parts if part["type"] != "reasoning_text")


async def post(session: aiohttp.ClientSession, path: str, data: bytes) -> tuple[int, str]:
    async with session.post(path, data=data) as response:
        raw = await response.read()
    if response.status != 200:
        return response.status, ""
    streamed = response.content_type == "text/event-stream"
    events = [line[6:] for line in raw.split(b"\n") if line.startswith(b"data: {")] if streamed else [raw]
    return 200, "".join(text_of(json.loads(event)) for event in events)


async def gauges(session: aiohttp.ClientSession) -> dict[str, float]:
    async with session.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name: sample.value for family in families for sample in family.samples}


def alone(url: str, question: Question) -> str:
    async def run() -> str:
        async with aiohttp.ClientSession(url) as session:
            status, text = await post(session, question[0], json.dumps(question[1]).encode())
        assert status == 200, status
        return text

    return asyncio.run(run())


def storm(url: str, asked: list[Question], answers: list[str], clients: int, count: int) -> dict[str, float]:
    """Sends `count` requests. Returns how many ended in each way, the peaks of memory, and the requests left over."""
    tally: collections.Counter[str] = collections.Counter()
    numbers, peaks, seconds = (
        iter(range(count)),
        {"sparse_kv_cache_bytes": 0.0, "process_resident_memory_bytes": 0.0},
        [0.05],
    )

    async def send(session: aiohttp.ClientSession, rng: random.Random) -> str:
        (path, body), answer = rng.choice(list(zip(asked, answers, strict=True)))
        body, kind, start = body | {"stream": rng.random() < 0.5}, rng.random(), asyncio.get_running_loop().time()
        if kind < 0.15:
            return f"malformed_{(await post(session, path, malformed(body, rng)))[0]}"
        try:
            async with asyncio.timeout(rng.random() * seconds[-1] if kind < 0.35 else None):
                status, text = await post(session, path, json.dumps(body).encode())
        except TimeoutError:
            return "hung_up"
        seconds.append(asyncio.get_running_loop().time() - start)
        return f"status_{status}" if status != 200 else "equal" if text == answer else "different"

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            outcome = await send(session, random.Random(number))
            tally[outcome] += 1
            now = await gauges(session)
            peaks.update({name: max(peak, now[name]) for name, peak in peaks.items()})

    async def run() -> dict[str, float]:
        async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
            before = await gauges(session)
            await asyncio.gather(*(client(session) for _ in range(clients)))
            await post(session, asked[0][0], json.dumps(asked[0][1]).encode())  # queued behind the last cancellations
            after = await gauges(session)
        return {
            **dict(sorted(tally.items())),
            "left_over": after["sparse_kv_requests_running"] + after["sparse_kv_requests_waiting"],
            "peak_cache_mb": peaks["sparse_kv_cache_bytes"] / 1e6,
            "first_resident_mb": before["process_resident_memory_bytes"] / 1e6,
            "peak_resident_mb": peaks["process_resident_memory_bytes"] / 1e6,
        }

    return asyncio.run(run())


def main(args: argparse.Namespace, folder: Path) -> None:
    from harness import Report  # here, since the tests use the clients above without the rest of bench/
    from server_rig import GRANITE, load, random_model, served

    fields = {"budget": args.budget, "kv_type": args.kv_type, "device": "cpu", "threads": args.threads}
    fields |= random_model(folder, "tiny", GRANITE) | {"num_kvcache_blocks": args.blocks}
    asked, answers = questions(args.questions, args.words, seed=0), []
    with served(lambda: load(fields)) as (service, call):
        call(alone, ("/v1/completions", {"prompt": [0] * 200, "max_tokens": 1}))  # fills one block
        budget = service.engine.cache_bytes() * args.blocks
        for question in asked:
            answers.append(call(alone, question))
            service.engine.reset_prefix_cache()
        result = call(storm, asked, answers, args.clients, args.requests)
        Report(args.output, "server_stress").add(**result, budget_mb=budget / 1e6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--questions", type=int, default=96, help="distinct requests")
    parser.add_argument("--words", type=int, default=1000, help="of the longest prompt")
    parser.add_argument("--blocks", type=int, default=128, help="of 256 tokens: few, so that prefixes are evicted")
    parser.add_argument("--kv-type", default="Q8_0")
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("-o", "--output", type=Path, default=Path("bench-results"))
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
