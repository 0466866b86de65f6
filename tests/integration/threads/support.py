from dataclasses import replace

import httpx

from stepwire import Caller
from tests.apps import agents

agent = replace(agents.agent, max_history_events=1)
"""Continues as new at every chance."""


def authorize(request, session):
    """Believes the request's headers, and takes no notice of the session's name."""
    if user := request.headers.get("x-user"):
        return Caller(user, request.headers.get("x-rights", "read send approve cancel").split())
    return None


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


def messages_in(values):
    return [(message["type"], message["content"]) for message in values["messages"]]


async def new_thread(sdk, **options):
    return (await sdk.threads.create(**options))["thread_id"]


def streamed_texts(parts):
    """What a client that merges chunks by id, and honours removals, ends up with."""
    texts = {}
    for chunk, _ in (part.data for part in parts if part.event == "messages"):
        if chunk["type"] == "remove":
            del texts[chunk["id"]]
        elif chunk["content"]:
            texts[chunk["id"]] = texts.get(chunk["id"], "") + chunk["content"]
    return list(texts.values())


def http(stack, user):
    return httpx.AsyncClient(base_url=stack.gateway.url, headers={"x-user": user}, timeout=30)
