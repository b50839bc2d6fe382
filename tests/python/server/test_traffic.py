"""Long waits, disconnects, slow clients, failures and many clients at once."""

import http.client
import itertools
import json
import re
import runpy
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from server.rig import PATIENCE, prose, running, until
from server.shapes import (
    APIS,
    CHAT,
    CHATS,
    COMPLETIONS,
    MESSAGES,
    TOOLS,
    answer_of,
    ask,
    body,
    call_text,
    events,
    refusal,
    streamed,
)
from sparse_kv.core.native import cpu
from sparse_kv.server import generation, sending, service


@pytest.fixture(scope="module")
def one_at_a_time():
    with running(max_num_seqs=1) as server:
        yield server


def steps_with_tokens(server):
    return sum(any(output.token_ids for output in step) for step in server.engine.steps)


@pytest.mark.parametrize("path", APIS)
def test_keep_alives_fill_a_queue_a_prefill_and_a_withheld_call(server, monkeypatch, path):
    """The engine takes a step only when the client has got an event, so any silence would last for ever."""
    assert sending.KEEP_ALIVE_SECONDS < 3
    monkeypatch.setattr(sending, "KEEP_ALIVE_SECONDS", 0.005)
    server.says(call_text("a"))
    fields = {"stream": True, "stream_options": {"include_usage": True}, "tools": TOOLS.get(path)}
    with server.held() as allow:
        stream = events(path, server.send(path, body(path, prose(600), **fields)).getresponse())
        got = list(itertools.islice(stream, 5))
        assert not server.engine.steps
        allow()
        got += [allow() or event for event in stream]
    assert answer_of(path, got).calls == ([("write", {"text": "a"})] if path in CHATS else [])
    assert (got[4] == {"type": "ping"}) == (path == MESSAGES)


def test_a_slow_reply_that_is_not_streamed_sends_spaces_and_breaks_off_if_it_fails(server, monkeypatch):
    monkeypatch.setattr(sending, "KEEP_ALIVE_SECONDS", 0.005)
    monkeypatch.setattr(sending, "STATUS_SECONDS", 0.005)
    with server.held():
        response = server.send(CHAT, body(CHAT, limit=2)).getresponse()
        assert response.read(3) == b"   "
    assert json.load(response)["usage"]["completion_tokens"] == 2
    with server.held() as allow:
        response = server.send(CHAT, body(CHAT)).getresponse()
        server.fail_next_step()
        allow()
        with pytest.raises(http.client.IncompleteRead):
            response.read()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "steps"), [("queued", 0), ("prefill", 2), ("decode", 8)])
def test_a_disconnect_ends_the_work_within_a_step_and_the_retry_resumes(one_at_a_time, phase, steps, stream):
    server, request = one_at_a_time, body(CHAT, prose(1200), 12, stream=stream, ignore_eos=True)
    server.engine.steps.clear()
    cancelled = server.ended("cancelled")
    with server.held() as allow:
        if phase == "queued":
            ahead = server.send(CHAT, body(CHAT, "Hi", 2000, ignore_eos=True, stream=True))
            ahead.getresponse()
        connection = server.send(CHAT, request)
        if phase == "queued":
            until(lambda: allow() or (server.engine.scheduler.waiting and server.engine.scheduler.running))
        else:
            allow(steps)
            until(lambda: len(server.engine.steps) == steps)
        connection.close()
        until(lambda: server.ended("cancelled") == cancelled + 1)
        if phase == "queued":
            ahead.close()
            until(lambda: server.ended("cancelled") == cancelled + 2)
    until(lambda: not server.engine.has_work)
    own = [output for step in list(server.engine.steps) for output in step if output.prompt_tokens > 1200]
    assert steps <= len(own) <= (steps and steps + 1)
    retry = ask(server, CHAT, request["messages"], 12, ignore_eos=True)
    assert retry.cached >= min(256 * steps, retry.prompt - 1) and retry.output == 12


def test_a_running_answer_gets_several_steps_for_each_slow_chunk(server):
    def slow_chunks():
        if not server.engine.decode_only:
            time.sleep(0.2)

    with server.held():
        answer = server.send(CHAT, body(CHAT, limit=4000, ignore_eos=True, stream=True))
        answer.getresponse()
    until(lambda: any(x.is_decoding for x in list(server.engine.scheduler.running.values())))
    server.engine.before_step = slow_chunks
    ask(server, CHAT, prose(700), 1)
    answer.close()
    kinds = "".join("pd"[all(x.prompt_tokens < 700 for x in step)] for step in list(server.engine.steps))
    assert re.fullmatch("d+pd+pd+pd*", kinds)
    until(lambda: not server.engine.has_work)


def test_a_long_max_tokens_reserves_nothing(server):
    """Twenty answers that may each fill the context would need more than twice the cache."""
    with server.held() as allow:
        connections = [server.send(CHAT, body(CHAT, prose(10), 32000, ignore_eos=True)) for _ in range(20)]
        until(lambda: allow() or len(server.engine.scheduler.running) == 20)
        for connection in connections:
            connection.close()
    until(lambda: not server.engine.has_work)


def test_counting_and_unknown_paths_do_not_wait_for_the_engine(server):
    request = body(MESSAGES, prose(300), 1, system="Be brief.", tools=TOOLS[MESSAGES])
    with server.held():
        waiting = server.send(MESSAGES, request)
        counts = {server.json(f"{MESSAGES}/count_tokens?beta=true", request)["input_tokens"] for _ in range(20)}
        assert all("no such path" in refusal(server, "/api/event", {}, 404)["message"] for _ in range(20))
        assert not server.engine.steps
    assert counts == {answer_of(MESSAGES, [json.load(waiting.getresponse())]).prompt}


def test_long_tokenizations_stall_nobody(server, monkeypatch):
    begun, done = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(server.service.chat, "encode", lambda _: begun.release() or (done.wait(PATIENCE) and [5]))
    slow = [server.send(COMPLETIONS, body(COMPLETIONS, limit=1)) for _ in range(40)]
    assert all(begun.acquire(timeout=PATIENCE) for _ in slow)
    assert ask(server, CHAT, limit=2).output == 2
    done.set()
    assert all(connection.getresponse().status == 200 for connection in slow)


def test_a_client_that_stops_reading_stalls_nobody_and_is_dropped(server, monkeypatch):
    monkeypatch.setattr(generation, "MAX_BACKLOG", 50)
    monkeypatch.setattr(server.engine.model, "name", "m" * 200_000)  # in every chunk, to fill the socket's buffers
    response = server.send(CHAT, body(CHAT, limit=4000, ignore_eos=True, stream=True)).getresponse()
    until(lambda: server.engine.steps)
    until(lambda: not server.engine.has_work)
    assert steps_with_tokens(server) < 1000 and ask(server, CHAT, limit=2).output == 2
    assert "behind" in list(events(CHAT, response))[-1]["error"]["message"]


def test_a_full_queue_gets_429_at_once(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_REQUESTS", 2)
    with server.held():
        admitted = [server.send(CHAT, body(CHAT, limit=1, stream=True)).getresponse() for _ in range(2)]
        assert refusal(server, CHAT, body(CHAT), 429)["code"] == "rate_limit_exceeded"
        assert refusal(server, MESSAGES, body(MESSAGES), 429)["type"] == "rate_limit_error"
    assert all(response.read().endswith(b"[DONE]\n\n") for response in admitted)
    assert ask(server, CHAT, limit=1).output == 1


@pytest.mark.parametrize("path", APIS)
def test_a_failed_step_fails_its_requests_and_the_server_goes_on(server, path):
    expected = ask(server, path, limit=4).text
    server.fail_next_step()
    assert refusal(server, path, body(path), 500)["message"] == "the engine failed: division by zero"
    assert ask(server, path, limit=4).text == expected
    server.fail_next_step()
    last = streamed(server, path, body(path))[-1]
    assert last.get("response", last)["error"]["message"] == "the engine failed: division by zero"
    assert ask(server, path, limit=4).text == expected


def test_a_failed_step_spares_the_requests_in_the_queue():
    with running(max_num_seqs=1) as server:
        with server.held() as allow:
            first, second = (server.send(CHAT, body(CHAT, limit=50)) for _ in range(2))
            until(lambda: allow() or (server.engine.scheduler.running and server.engine.scheduler.waiting))
            failures = [ZeroDivisionError()]
            server.engine.scheduler.schedule = mock.Mock(wraps=server.engine.scheduler.schedule)
            server.engine.scheduler.schedule.side_effect = itertools.chain(failures, itertools.repeat(mock.DEFAULT))
        assert sorted(each.getresponse().status for each in (first, second)) == [200, 500]


def test_an_idle_server_gives_its_prefixes_back_when_memory_runs_short(server, monkeypatch):
    ask(server, CHAT, prose(300), 1)
    assert server.metric("cache_bytes")
    monkeypatch.setattr(cpu, "available_memory", lambda: 40 << 20)
    until(lambda: not server.metric("cache_bytes"))


def test_a_request_that_fails_does_so_alone(server):
    with server.held():
        sound = server.send(CHAT, body(CHAT, limit=20, ignore_eos=True, stream=True)).getresponse()
        server.says("not JSON")  # which the constraint forbids, so the script raises
        broken = server.send(CHAT, body(CHAT, response_format={"type": "json_object"}))
    assert broken.getresponse().status == 500
    assert list(events(CHAT, sound))[-1]["choices"][0]["finish_reason"] == "length"


def test_the_log_and_the_metrics_count_tokens_and_hold_no_prompt(server, monkeypatch, caplog):
    monkeypatch.setattr(generation, "PROGRESS_SECONDS", 0)
    text, kinds = prose(1100), [f'tokens_total{{kind="{kind}"}}' for kind in ("cached", "read", "generated")]
    ask(server, COMPLETIONS, text, 1)
    assert re.search(r"reading, 5\d\d of 1,100 prompt tokens at [\d,.]+/s", caplog.text)
    before = [server.metric(name) for name in kinds]
    ask(server, COMPLETIONS, text[:1000] + "!" * 50, 3)
    assert [server.metric(name) - count for name, count in zip(kinds, before, strict=True)] == [1000, 50, 3]
    speed = r"at [\d,.]+/s"
    line = rf"1,050 prompt tokens, 1,000 cached \(diverged at 1,000\), 50 read {speed}; 3 generated {speed}; .*length"
    assert len(re.findall(line, caplog.text)) == 1
    refusal(server, CHAT, body(CHAT, [{"role": text, "content": text}]))
    assert text[:20] not in caplog.text
    assert server.metric("cache_bytes") > 0 and server.metric("cache_capacity_tokens") == 128 * 256


def test_many_clients_with_disconnects_and_malformed_bodies_get_their_answers_alone():
    stress = runpy.run_path(str(Path(__file__).parents[3] / "bench" / "server_stress.py"))
    asked, answers = stress["questions"](12, words=150, seed=0), []
    with running(kv_type="FP32") as server:  # in Q8_0 a near tie depends on which prompt came first, and was shared
        for question in asked:
            answers.append(stress["alone"](server.url, question))
            server.engine.reset_prefix_cache()
        result = stress["storm"](server.url, asked, answers, clients=16, count=200)
    outcomes = {name for name in result if not name.endswith("_mb") and result[name]}
    assert outcomes - {"malformed_200"} == {"equal", "hung_up", "malformed_400"} and any(answers)
