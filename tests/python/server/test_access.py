"""Who is let in, and the limits on what they send."""

import gzip
import json
import random
import socket

import anthropic
import openai
import pytest

from server.rig import Client, running
from server.shapes import APIS, CHAT, CHATS, MESSAGES, RESPONSES, TOOLS, ask, body, refusal
from sparse_kv.server.access import Access
from sparse_kv.server.apis.body import MAX_NESTING
from sparse_kv.server.connections import MAX_BODY_BYTES
from sparse_kv.server.server import warn_if_exposed

PAGE = "https://page.example"


@pytest.fixture(scope="module")
def guarded():
    with running(access=Access("sesame", ["Box.example"], [PAGE])) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Origin": PAGE}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_web_page_can_neither_use_the_server_nor_read_from_it(server, headers, status):
    for path, request in ((CHAT, body(CHAT, limit=1)), ("/v1/models", None), ("/metrics", None), ("/health", None)):
        got, reply_headers, _ = server.fetch(path, request, headers | {"Content-Type": "text/plain"})
        assert got == status and "Access-Control-Allow-Origin" not in reply_headers


def test_hosts_and_origins_can_be_let_in(guarded):
    key, asking = {"X-Api-Key": "sesame"}, {"Access-Control-Request-Headers": "x-api-key"}
    assert guarded.fetch("/v1/models", None, key | {"Host": "box.example:80"})[0] == 200
    status, headers, _ = guarded.fetch(CHAT, None, asking | {"Origin": PAGE}, "OPTIONS")
    assert (status, headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    status, headers, _ = guarded.fetch(CHAT, body(CHAT, limit=1, stream=True), key | {"Origin": PAGE})
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert guarded.fetch(CHAT, None, asking | {"Origin": f"{PAGE}.other.example"}, "OPTIONS")[0] == 403


def test_all_but_health_needs_the_key(guarded):
    right, wrong = Client(guarded.port, "sesame"), Client(guarded.port, "sesam")
    assert right.openai.chat.completions.create(**body(CHAT, limit=1)).usage.completion_tokens == 1
    assert right.anthropic.messages.create(**body(MESSAGES, limit=1)).usage.output_tokens == 1
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        wrong.openai.models.list()
    with pytest.raises(anthropic.AuthenticationError, match="missing or wrong"):
        wrong.anthropic.messages.create(**body(MESSAGES))
    assert [guarded.fetch(path, None, {"X-Api-Key": "é"})[0] for path in ("/metrics", "/health")] == [401, 200]


@pytest.mark.parametrize(
    ("address", "key", "warned"),
    [
        ("0.0.0.0", None, True),
        ("::", None, True),
        ("0.0.0.0", "k", False),
        ("127.0.0.1", None, False),
        ("::1", None, False),
    ],
)
def test_another_interface_without_a_key_gets_a_warning(caplog, address, key, warned):
    warn_if_exposed(address, Access(key))
    assert ("--api-key" in caplog.text) == warned


def test_health_is_503_until_the_model_is_ready():
    statuses = []
    with running(while_loading=lambda client: statuses.append(client.fetch("/health")[0])) as server:
        assert [*statuses, server.fetch("/health")[0]] == [503, 200]


def test_a_large_body_is_refused_whether_or_not_it_declares_its_size(server):
    assert server.fetch(CHAT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    status, _, data = server.fetch(CHAT, gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1), {"Content-Encoding": "gzip"})
    assert status == 413 and "32 MiB" in json.loads(data)["error"]["message"]
    assert server.fetch(CHAT, b" " * (8 << 20) + json.dumps(body(CHAT, limit=1)).encode())[0] == 200


@pytest.mark.parametrize("path", [*APIS, f"{MESSAGES}/count_tokens"])
def test_a_malformed_body_gets_400(server, path):
    for data in (b"", b"{", b"[]", b"null", b"{}", b"\xff", b'{"temperature": NaN}'):
        assert refusal(server, path, data)["type"] == "invalid_request_error"
    assert str(MAX_NESTING) in refusal(server, path, b"[" * 100_000)["message"]
    assert server.fetch(path, b"not gzip", {"Content-Encoding": "gzip"})[0] == 400
    assert "POST" in refusal(server, path, None, 405)["message"]


def test_nesting_just_within_the_limit_is_answered(server):
    def tools(levels):
        parameters = json.loads('{"a":' * levels + "1" + "}" * levels)
        return [TOOLS[MESSAGES][0] | {"input_schema": parameters}]

    assert ask(server, MESSAGES, limit=1, tools=tools(MAX_NESTING - 3)).output == 1
    assert "levels" in refusal(server, MESSAGES, body(MESSAGES, tools=tools(MAX_NESTING)))["message"]


def mutations(value):
    """The value with one part, at any depth, left out or replaced by a value of another shape."""
    yield from (None, True, -1, 1.5, "", "x", [], [None], [{}], {}, {"type": []})
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        for part in [..., *mutations(value[key])]:
            changed = value.copy()
            changed[key] = part
            if part is ...:
                del changed[key]
            yield changed


@pytest.mark.parametrize("path", CHATS)
def test_no_change_to_a_rich_body_gets_a_500(server, path):
    parts, schema = [{"type": "text", "text": "a"}], {"type": "json_schema", "schema": {"type": "object"}}
    call, choice = {"name": "write", "arguments": "{}"}, {"type": "function", "name": "write"}
    turns, fields = {
        CHAT: (
            [
                {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
                {"role": "tool", "tool_call_id": "1", "content": parts},
            ],
            {"tool_choice": {"function": choice}, "response_format": {"type": "json_schema", "json_schema": schema}},
        ),
        RESPONSES: (
            [
                {"type": "reasoning", "summary": parts},
                {"type": "function_call", "call_id": "1", **call},
                {"type": "function_call_output", "call_id": "1", "output": parts},
            ],
            {"tool_choice": choice, "text": {"format": schema}, "reasoning": {"effort": "low"}},
        ),
        MESSAGES: (
            [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "write", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]},
            ],
            {"tool_choice": choice | {"type": "tool"}, "output_config": {"format": schema}, "system": parts},
        ),
    }[path]
    request = body(path, [{"role": "user", "content": parts}, *turns], 1, tools=TOOLS[path], **fields)
    bodies = [json.dumps(each) for each in mutations(request) if ": 1," in json.dumps(each)]  # those with the limit
    statuses = {server.fetch(path, data)[0] for data in random.Random(0).sample(bodies, 150)}
    assert statuses == {200, 400}


def test_a_body_longer_than_it_declares_stays_out_of_the_log(server, caplog):
    data = json.dumps(body(CHAT, "the secret " * 20)).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 70\r\n\r\n"
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        connection.recv(4096)
        connection.sendall(head.encode() + data)
        assert b" 400 " in connection.makefile("rb").read()
    assert "secret" not in caplog.text
