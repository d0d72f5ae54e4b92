"""What the server turns away, and how."""

import json
import logging
import shutil

import pytest

from specdec import SpecdecError
from tests.support.server import CHAT, HELLO, JSON, TEXT, ServerOptions, bodies, connect, openai, read

TOOL = {"type": "function", "function": {"name": "f"}}


def with_parts(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def refused(answer, status):
    assert answer[0] == status
    assert set(answer[1]["error"]) == {"message", "type", "param", "code"}
    return openai.types.ErrorObject.model_validate(answer[1]["error"], strict=True)


@pytest.mark.parametrize(
    ("path", "extra", "param", "words"),
    [
        (CHAT, {"tools": [TOOL]}, "tools", "does not support"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "does not support"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format", "does not support"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort", "does not support"),
        (CHAT, {"messages": [HELLO[0] | {"tool_calls": [TOOL]}]}, "messages.0.tool_calls", "does not support"),
        (CHAT, {"guided_regex": "a*"}, "guided_regex", "does not know"),
        (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role", "'user'"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens", "differs"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "not a template var"),
        (CHAT, {"chat_template_kwargs": {"custom_tools": [TOOL]}}, "chat_template_kwargs", "plain value"),
        (CHAT, with_parts({"type": "text"}), "messages.0.content.0.text", "must have"),
        (CHAT, with_parts({"type": "image", "image": "a.png"}), "messages.0.content.0.type", "'image_url'"),
        (TEXT, {"echo": True}, "echo", "does not support"),
        (TEXT, {"suffix": "x"}, "suffix", "does not support"),
        (TEXT, {"best_of": 2}, "best_of", "does not support"),
        (TEXT, {"n": 129}, "n", "128"),
        (TEXT, {"n": 65, "prompt": ["a", "b"]}, "n", "130 choices"),
        (TEXT, {"stop": ["x"] * 17}, "stop", "at most 16"),
        (TEXT, {"stop": "x" * 1025}, None, "1024 characters"),
        (TEXT, {"max_tokens": "5"}, "max_tokens", "integer"),
        (TEXT, {"temperature": float("nan")}, None, "temperature"),
        (TEXT, {"logit_bias": {"128": 1}}, None, "vocabulary"),
        (TEXT, {"prompt": [128]}, None, "vocabulary"),
        (TEXT, {"prompt": ""}, None, "empty"),
        (TEXT, {"prompt": "x" * 128, "stream": True}, None, "too long"),
        (TEXT, {"prompt": "\ud800"}, None, "Invalid JSON"),
    ],
)
def test_a_bad_field_is_named(server, path, extra, param, words):
    error = refused(server.send(path, ({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | extra), 400)
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert words in error.message


def test_every_field_of_the_official_client_has_been_decided_on():
    chat, text = openai.types.chat.completion_create_params, openai.types.completion_create_params
    assert set(chat.CompletionCreateParamsBase.__annotations__) <= set(bodies.ChatBody.model_fields)
    assert set(text.CompletionCreateParamsBase.__annotations__) <= set(bodies.CompletionBody.model_fields)


def test_fields_that_change_nothing_are_taken(server):
    body = {"messages": HELLO, "seed": 1, "max_tokens": 4}
    extra = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "u", "audio": None}
    assert server.send(CHAT, body | extra)[1]["choices"] == server.send(CHAT, body)[1]["choices"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"n": %s}' % (b"9" * 9999)], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    refused(server.send(TEXT, body), 400)


@pytest.mark.parametrize(("depth", "status"), [(190, 200), (210, 400), (100_000, 400)])
def test_nesting_is_limited(server, depth, status):
    body = b'{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "metadata": %s}'
    assert server.send(CHAT, body % (b"[" * depth + b"]" * depth))[0] == status


@pytest.mark.parametrize(
    ("item", "count", "words"), [([], 2**16, "lists and objects"), ("\\", 2**16, "strings"), (1, 2**20 + 1, "values")]
)
def test_a_body_of_countless_values_is_not_parsed(item, count, words):
    with pytest.raises(bodies.ApiError, match=f"has over .*{words}"):
        bodies.CompletionBody.parse(json.dumps({"prompt": [item] * count}).encode())


def test_json_inside_a_string_is_not_counted():
    prompt = '["\\",{' * 2**20
    assert bodies.CompletionBody.parse(json.dumps({"user": "\\", "prompt": prompt}).encode()).prompt == prompt


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert "262144 bytes" in refused(server.send(TEXT, b"", JSON | {"content-length": str(2**40)}), 413).message


def test_a_large_body_of_unstated_length_is_refused(server):
    refused(server.send(TEXT, iter([b" " * 2**16] * 5)), 413)


def test_a_body_that_never_comes(server, monkeypatch):
    monkeypatch.setattr("specdec.server.app.BODY_SECONDS", 0.01)
    refused(read(server.open(TEXT, b"{", JSON | {"content-length": "2"})), 408)


def test_other_mistakes_have_the_same_shape(server):
    refused(server.send("/v1/embeddings", {}), 404)
    refused(server.send(CHAT), 405)
    refused(server.send(TEXT, {"prompt": "a"}, {"content-type": "text/plain"}), 415)
    with pytest.raises(openai.NotFoundError, match="has 'tiny'"):
        server.client.completions.create(model="other", prompt="a")


def test_templates_render_in_a_sandbox_with_their_variables(make_server, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__name__ if escape else word }}")
    server = make_server(tmp_path)
    _, answer = server.send(CHAT, {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": {"word": "abc"}})
    assert answer["usage"]["prompt_tokens"] == 3
    error = refused(server.send(CHAT, {"messages": HELLO, "chat_template_kwargs": {"escape": True}}), 400)
    assert "unsafe" in error.message


def test_everything_but_health_needs_the_key(make_server):
    server = make_server(api_key="sesame")
    assert server.client.completions.create(model="tiny", prompt="a").choices
    assert server.send("/health") == (200, {"status": "ok"})
    for path in ("/v1/models", "/metrics", "/openapi.json", "/health/../metrics", TEXT):
        assert refused(server.send(path), 401).code == "invalid_api_key"
    for header in ("sesame", "Basic sesame", "Bearer ", "Bearer sesam", "Bearer sesame2", "Bearer s\xe9same"):
        refused(server.send("/v1/models", headers={"authorization": header}), 401)
    with connect(server.url, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()


@pytest.mark.parametrize("key", ["", "two words", "clé"])
def test_a_key_that_no_client_could_send(key):
    with pytest.raises(SpecdecError, match="API key"):
        ServerOptions(model_name="tiny", api_key=key)


def test_prompts_stay_out_of_the_logs(make_server, caplog):
    caplog.set_level(logging.DEBUG)
    server = make_server()
    for extra in ({}, {"stream": True}, {"n": 0}, {"prompt": "private" * 99}):
        server.send(TEXT + "?private", {"prompt": "private"} | extra)
    assert "Serving tiny" in caplog.text
    assert "private" not in caplog.text
