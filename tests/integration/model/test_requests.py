"""What a name and its options send, and where."""

import asyncio
import json
import logging
from base64 import b64encode

import pytest

from stepwire_temporal.models import ModelRequest
from stepwire_temporal.models.errors import ModelError
from stepwire_temporal.models.litellm import preload
from stepwire_temporal.models.named import LiteLLMModel, NamedModel
from stepwire_temporal.testing.model import HttpError, Raw, Usage
from tests.integration.model.support import (
    ANTHROPIC,
    OPENAI,
    QUESTION,
    RESPONSES,
    all_formats,
    ask,
    failure,
    text_of,
)
from tests.support import eventually

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


async def whole(model, *tools, **request):
    return [chunk async for chunk in model.stream(ModelRequest(QUESTION, tools, **request))]


@pytest.mark.parametrize(
    ("name", "options", "format"),
    [
        ("openai/gpt-6-luna", {}, "chat"),
        ("gpt-6-luna", {"reasoning_effort": "high"}, "responses"),
        ("openai/gpt-5.3-codex", {}, "responses"),
        ("claude-sonnet-5-5", {}, "anthropic"),
    ],
)
async def test_a_custom_url_gets_the_format_that_litellm_sends(scripted, name, options, format):
    await ask(name, options=options)
    await ask(name, options=options | {"drop_params": True})
    assert [request.format for request in scripted.requests] == [format, format]
    assert len({request.body["model"] for request in scripted.requests}) == 1


@pytest.mark.parametrize(
    ("name", "path"), [("openai/gpt-6-luna", "responses"), ("openai/gpt-4o", "chat/completions")]
)
async def test_openai_itself_is_told_to_store_nothing(name, path, monkeypatch):
    sent = []

    async def post(client, path, body, *_):
        sent.append((path, body["store"]))
        raise TypeError("It is not sent.")

    monkeypatch.setattr("stepwire_temporal.models.chat.post", post)
    await failure(name, options={"api_base": "https://api.openai.com/v1", "api_key": "unused"})
    assert sent == [(f"/{path}", False)]


@pytest.mark.parametrize(
    ("name", "options", "sent"),
    [
        (OPENAI, {"max_tokens": 9, "extra_body": {"min_p": 1}}, {"max_tokens": 9, "min_p": 1}),
        (OPENAI, {"top_k": 5}, {"top_k": 5}),
        ("openai/gpt-6-luna", {"max_tokens": 9}, {"max_completion_tokens": 9}),
        (
            RESPONSES,
            {"max_tokens": 99, "reasoning_effort": "low"},
            {"max_output_tokens": 99, "reasoning": {"effort": "low"}},
        ),
        (
            ANTHROPIC,
            {"stop": "END", "user": "u", "tool_choice": "required", "parallel_tool_calls": False},
            {
                "stop_sequences": ["END"],
                "metadata": {"user_id": "u"},
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
        ),
        (
            "anthropic/claude-opus-5-5",
            {"reasoning_effort": "high"},
            {
                "output_config": {"effort": "high"},
                "thinking": {"type": "adaptive", "display": "summarized"},
            },
        ),
        ("mistral/mistral-large-latest", {"seed": 7}, {"random_seed": 7}),
    ],
)
async def test_an_option_means_the_same_with_and_without_litellm(scripted, name, options, sent):
    await ask(name, options=options)
    await ask(name, options=options | {"drop_params": True})
    for request in scripted.requests:
        assert {key: request.body.get(key) for key in sent} == sent


@pytest.mark.parametrize("options", [{}, {"drop_params": True}], ids=["direct", "litellm"])
async def test_claude_is_asked_to_cache_and_given_room(scripted, options):
    await ask(ANTHROPIC, [{"role": "system", "content": "Be brief."}, *QUESTION], options=options)
    [request] = scripted.requests
    assert json.dumps(request.body).count('"ephemeral"') == 2
    assert request.body["max_tokens"] >= 32_000


@all_formats
async def test_a_tools_image_reaches_the_model(scripted, name):
    scripted.strict = True
    call = {"id": "a", "type": "function", "function": {"name": "locate", "arguments": "{}"}}
    history = [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Map"}, IMAGE]},
    ]
    await ask(name, history)
    assert "AAAA" in json.dumps(scripted.requests[0].messages[-1])


@all_formats
async def test_the_worker_never_fetches_an_images_url(scripted, name):
    connections = []
    async with await asyncio.start_server(lambda *_: connections.append(1), "127.0.0.1") as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/a.png"
        await ask(name, [{"role": "user", "content": [IMAGE | {"image_url": {"url": url}}]}])
    assert url in json.dumps(scripted.requests[0].body)
    assert not connections


@pytest.mark.parametrize("name", [OPENAI, ANTHROPIC, "groq/any"])
async def test_tenants_share_a_connection_and_keep_their_keys(scripted, name, caplog):
    caplog.set_level(logging.DEBUG)
    keys = [f"tenant-{number}-secret" for number in range(3)]
    for key in keys:
        await whole(model := NamedModel(name, api_key=key), options={"api_key": "the agent's"})
    scripted.on("hi", HttpError(401, f"{key} is wrong"))
    with pytest.raises(ModelError) as caught:
        await whole(model)

    for key, request in zip(keys, scripted.requests, strict=False):
        assert key in request.headers.get("x-api-key", request.headers.get("authorization"))
    assert len({request.connection for request in scripted.requests}) == 1
    assert "-secret" not in f"{model!r} {caught.value.detail} {caplog.text}"


async def test_anthropics_key_and_token_go_in_their_own_headers(scripted, monkeypatch):
    await ask(ANTHROPIC, options={"api_key": "key"})
    await ask(ANTHROPIC, options={"api_key": "key", "extra_headers": {"authorization": "gateway"}})
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    await ask(ANTHROPIC)
    assert [
        (r.headers.get("x-api-key"), r.headers.get("authorization")) for r in scripted.requests
    ] == [
        ("key", None),
        ("key", "gateway"),
        (None, "Bearer token"),
    ]


async def test_another_service_gets_nothing_of_openais(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_ORGANIZATION", "org-ours")
    await ask(OPENAI)
    await ask("deepseek/any")
    ours, other = (request.headers for request in scripted.requests)
    assert (ours["openai-organization"], other.get("openai-organization")) == ("org-ours", None)
    assert other["authorization"] == "Bearer key-for-deepseek"


@all_formats
@pytest.mark.parametrize(
    "noise", [b"data: null\n\n", b"data:\n\n", b"event: ping\ndata: ping\n\n", b"data: {}\n\n"]
)
async def test_noise_between_deltas_is_skipped(scripted, name, noise):
    scripted.on("hi", ["One", Raw(noise), " two"])
    assert text_of(await ask(name)) == "One two"


async def test_litellms_callbacks_fire_and_a_router_can_make_the_call(scripted, monkeypatch):
    litellm, seen = await asyncio.to_thread(preload), []

    class Logger(litellm.integrations.custom_logger.CustomLogger):
        async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
            seen.append(response_obj.usage.total_tokens)

        async def async_log_failure_event(self, kwargs, response_obj, start_time, end_time):
            seen.append("failed")

    for name in [name for name in vars(litellm) if name.endswith("_callback")]:
        if isinstance(getattr(litellm, name), list):
            monkeypatch.setattr(litellm, name, [])
    monkeypatch.setattr(litellm, "callbacks", [Logger()])
    router = litellm.Router([{"model_name": "main", "litellm_params": {"model": OPENAI}}])
    scripted.on("hi", ["Hello", Usage(7, 2)], HttpError(400))

    assert text_of(await whole(LiteLLMModel("main", router=router))) == "Hello"
    await eventually(lambda: seen == [9])
    with pytest.raises(ModelError):
        await whole(LiteLLMModel(OPENAI))
    await eventually(lambda: seen == [9, "failed"])


@all_formats
async def test_a_password_in_the_url_is_sent_as_basic_authentication(scripted, name):
    url = scripted.url.replace("://", "://ann:open%20up@")
    await ask(name, options={"api_base": url, "api_key": "none"})
    [request] = scripted.requests
    assert request.headers["authorization"] == f"Basic {b64encode(b'ann:open up').decode()}"
