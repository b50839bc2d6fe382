"""No client holds up another, and an engine that has failed for good says so."""

import contextlib
import json
import resource
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from server.rig import PATIENCE, Client, ScriptedEngine, command, model_folder, prose, running, until
from server.shapes import CHAT, CHATS, COMPLETIONS, ask, body, refusal
from sparse_kv.engine.model import Model
from sparse_kv.server import connections, engine_loop, preparing, sending, service
from sparse_kv.server.access import Access
from sparse_kv.server.catalog import Catalog
from sparse_kv.server.server import listen, serving

HALF_SENT = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n{{".encode()
# A process with few descriptors, whose model fails for good once it has seen the token 7.
FRAGILE = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
from sparse_kv.engine.worker import Worker
execute, broken = Worker.execute, []
def failing(self, chunks):
    broken.extend(chunk for chunk in chunks if chunk.token_ids == [7])
    if broken:
        raise RuntimeError("CUDA error: an illegal memory access")
    return execute(self, chunks)
Worker.execute = failing
"""


@contextlib.contextmanager
def sockets(server, count, data=b""):
    with contextlib.ExitStack() as stack:
        opened = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE)) for _ in range(count)
        ]
        for each in opened:
            each.sendall(data)
        yield opened


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def test_the_command_outlasts_idle_sockets_has_its_given_names_and_exits_once_every_step_fails():
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 400
    names = ["--served-model-name", "team/small", "--served-model-name", "other"]
    with command("--model", model_folder(), *names, prelude=FRAGILE) as server:
        with sockets(server, 210) as idle:
            assert server.fetch("/health")[0] == 200 and ask(server, CHAT, limit=2).output == 2
            assert is_closed(idle[0]) and len(server.log()) < 2000
        assert [model.id for model in server.openai.models.list()] == ["team/small", "other"]
        assert server.openai.models.retrieve("team/small").id == "team/small"
        replies = [server.json(CHAT, body(CHAT, limit=1, model=name))["model"] for name in ("any", "other")]
        assert replies == ["team/small", "other"]
        assert "CUDA error" in refusal(server, COMPLETIONS, body(COMPLETIONS, [7]), 500)["message"]
        assert server.process.wait(PATIENCE) == 1
        assert "needs a restart: CUDA error" in server.log().splitlines()[-1]


def test_health_is_503_once_every_step_fails():
    model = Model(model_folder(), device="cpu", num_kvcache_blocks=16)
    with listen("127.0.0.1", 0) as listener, serving(listener, Access(), lambda: ScriptedEngine(model)) as running:
        client, running.engine.before_step = Client(listener.getsockname()[1]), lambda: 1 / 0
        with ThreadPoolExecutor(1) as thread:
            status = thread.submit(client.fetch, CHAT, body(CHAT))
            with pytest.raises(RuntimeError, match="fails at every step"):
                running.engine_loop.run()
        assert status.result()[0] == 500 and "every step" in refusal(client, "/health", None, 503)["message"]


def test_health_is_503_for_as_long_as_no_request_gets_memory(server, monkeypatch):
    def short(*_):
        raise MemoryError("none left")

    monkeypatch.setattr(engine_loop, "IDLE_SECONDS", 0.01)
    with server.engine.info.weights.register_forward_hook(short):
        assert "none left" in refusal(server, CHAT, body(CHAT), 500)["message"]
        until(lambda: server.fetch("/health")[0] == 503)
    until(lambda: server.fetch("/health")[0] == 200)


def test_a_short_request_is_served_beside_a_full_batch_of_endless_answers():
    with running(max_model_len=None) as server, contextlib.ExitStack() as stack:
        with server.held():
            endless = body(CHAT, limit=None, ignore_eos=True, stream=True)
            for _ in range(server.engine.plan.sequences):
                stack.enter_context(server.send(CHAT, endless).getresponse())
        assert ask(server, CHAT, limit=2).output == 2
        ends = [output.prompt_tokens for step in list(server.engine.steps) for output in step if output.finish_reason]
        assert len(ends) == 1


def test_a_long_prompt_has_full_chunks_alone_and_chunks_of_a_second_beside_a_short_chat(monkeypatch):
    """On the clock here, a prompt token takes 20 ms. The chat arrives during the second chunk."""
    now, chunks, arrived = [0.0], [], []
    monkeypatch.setattr(engine_loop, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    def slow(_, inputs):
        chunks.append(tokens := inputs[0].shape[1])
        now[0] += 0.02 * tokens
        if len(chunks) == 2:
            arrived.append((now[0], server.send(CHAT, body(CHAT, limit=2, stream=True)).getresponse()))

    with running(max_num_batched_tokens=None) as server:
        server.engine.info.weights.get_input_embeddings().register_forward_pre_hook(slow)
        long = ask(server, COMPLETIONS, text := prose(2400), 3)
        served = [any(x.finish_reason and x.prompt_tokens < 100 for x in step) for step in server.engine.steps]
        assert chunks[:2] == [1024, 1024] and max(chunks[2:]) <= 256 and served.index(True) <= 3
        assert max(chunks[3:]) <= 50 and arrived[0][1].read().endswith(b"[DONE]\n\n")
        assert (long.cached, long.output, ask(server, COMPLETIONS, text, 3).text) == (0, 3, long.text)


def test_half_sent_bodies_take_no_place_in_the_queue(server):
    with sockets(server, service.MAX_REQUESTS, HALF_SENT):
        assert ask(server, CHAT, limit=2).output == 2


def test_a_body_that_stalls_gets_408(server, monkeypatch):
    monkeypatch.setattr(connections, "UPLOAD_SECONDS", 0)
    with sockets(server, 1, HALF_SENT) as (stalled,):
        assert b" 408 " in stalled.recv(4096)


def test_the_oldest_upload_goes_when_uploads_take_too_much_memory(server, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UPLOAD_BYTES", 50_000)
    with sockets(server, 1, HALF_SENT + b" " * 40_000) as (oldest,):
        assert server.fetch("/health")[0] == 200
        assert server.fetch(CHAT, b" " * 40_000 + json.dumps(body(CHAT, limit=1)).encode())[0] == 200
        assert is_closed(oldest)


def test_idle_sockets_never_displace_an_answer(server, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    with server.held():
        answer = server.send(CHAT, body(CHAT, limit=2, stream=True)).getresponse()
        with sockets(server, 10) as idle:
            assert is_closed(idle[6])
    assert answer.read().endswith(b"[DONE]\n\n")


def test_a_client_that_never_reads_is_hung_up_on(server, monkeypatch):
    monkeypatch.setattr(sending, "WRITE_SECONDS", 0)
    monkeypatch.setattr(Catalog, "name_of", lambda *_: "m" * 2_000_000)  # in every chunk, to fill the socket's buffers
    before = server.ended("cancelled")
    with server.send(CHAT, body(CHAT, limit=4000, ignore_eos=True, stream=True)).getresponse():
        until(lambda: server.ended("cancelled") > before and not server.engine.has_work)


@pytest.mark.parametrize("path", CHATS)
def test_too_many_messages_or_parts_are_refused_before_they_are_rendered(server, path, monkeypatch):
    monkeypatch.setattr(server.service, "prepare", lambda *_: 1 / 0)
    many = body(path, [{"role": "user", "content": "a"}] * 200_000)
    assert "200,000 messages, and may have 16,384" in refusal(server, path, many)["message"]
    many = body(path, [{"role": "user", "content": [{}] * 200_000}])
    assert "may have 131,072" in refusal(server, path, many)["message"]


def test_brackets_and_roles_in_a_text_count_for_nothing(server):
    assert ask(server, CHAT, limit=1, user='{"role": [\\' * 200_000).output == 1


def test_megabytes_of_spaces_are_never_tokenized_at_once(server, monkeypatch):
    """With a long context, their count of tokens alone does not refuse them."""
    encoder, windows = server.service.chat._encoder, []
    monkeypatch.setattr(server.service.chat, "_limit", 400_000)
    monkeypatch.setattr(encoder, "_tokenize", lambda *x, run=encoder._tokenize: windows.append(len(x[0])) or run(*x))
    monkeypatch.setattr(encoder, "_chunk", lambda *x, run=encoder._chunk: (y := run(*x))._replace(ids=y.ids[:64]))
    assert "no word ends" in refusal(server, CHAT, body(CHAT, " " * 4_000_000))["message"] and max(windows) < 10_000


@pytest.mark.parametrize("cause", ["leaves", "too slow"])
def test_an_endless_template_stops(server, monkeypatch, cause):
    begun, ended = threading.Event(), threading.Event()

    def prepare(_):
        try:
            begun.set()
            endless = "{% for m in messages %}" * 3 + "{% if m.name %}{% endif %}" + "{% endfor %}" * 3
            server.engine.tokenizer.apply_chat_template(turns, chat_template=endless, tokenize=False)
        except preparing._Stopped:
            ended.set()
            raise

    turns = [{"role": "user", "content": "a"}] * 3000
    monkeypatch.setattr(server.service.chat, "prepare", prepare)
    if cause == "leaves":
        monkeypatch.setattr(preparing, "MAX_SECONDS", 10 * PATIENCE)
        with contextlib.closing(server.send(CHAT, body(CHAT, turns))):
            assert begun.wait(PATIENCE)
    else:
        monkeypatch.setattr(preparing, "MAX_SECONDS", 0)
        assert "takes over" in refusal(server, CHAT, body(CHAT, turns))["message"]
    assert ended.wait(PATIENCE)
