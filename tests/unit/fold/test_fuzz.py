"""No delivery makes either fold throw, or the two disagree.

STEPWIRE_FUZZ_EXAMPLES sets how many examples to try.
"""

import copy
import json
import os
from functools import cache

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stepwire.wire.codec import HEADERS
from stepwire.wire.identity import AGENT_ID
from tests.unit.fold.folds import kinds, shown
from tests.unit.fold.histories import RandomChannel

pytestmark = pytest.mark.extended

EXAMPLES = int(os.environ.get("STEPWIRE_FUZZ_EXAMPLES", "100"))

TRANSPORT = [header.name for header in HEADERS.values()] + ["supersedes", "role", "run-reason"]
CODEC = ["kind", "toolCallId", "partType", "id", "messageId", "messageMetadata", "transient"]
KEYS = ["output", "input", "errorText", "forkSeed", "messages", "codecMessageId", "__proto__"]

words = st.sampled_from(["", "true", "null", "[]", "{}", "-1", "constructor"]) | st.text(max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)
paths = st.one_of(
    st.sampled_from([["name"], ["data"], ["encoding"], ["action"], ["clientId"]]),
    st.sampled_from([["extras"], ["extras", "ai"], ["extras", "ephemeral"]]),
    st.sampled_from(TRANSPORT).map(lambda name: ["extras", "ai", "transport", name]),
    st.sampled_from(CODEC).map(lambda name: ["extras", "ai", "codec", name]),
)
# A server checks these three, so they are never nonsense.
STAMPED = {
    "action": st.integers(0, 6),
    "clientId": st.sampled_from([AGENT_ID, "eve", "eve~", None]),
    "encoding": st.sampled_from(["json", "base64", "vcdiff"]),
}


@cache
def sound_history(seed):
    return RandomChannel(seed, moves=50).live


def read(raw, path):
    for key in path:
        raw = raw.get(key) if isinstance(raw, dict) else None
    return raw


@st.composite
def damaged_histories(draw):
    """A sound history in which some fields hold nonsense, or what another delivery has there."""
    sound = sound_history(draw(st.integers(0, 30)))
    deliveries = list(sound)
    for _ in range(draw(st.integers(1, 12))):
        index, path = draw(st.integers(0, len(sound) - 1)), draw(paths)
        borrowed = st.sampled_from(sound).map(lambda other, path=path: read(other, path))
        value = draw(STAMPED.get(path[0], borrowed | values | values.map(json.dumps)))
        deliveries[index] = copy.deepcopy(deliveries[index])
        if isinstance(holder := read(deliveries[index], path[:-1]), dict):
            holder[path[-1]] = copy.deepcopy(value)
    return deliveries


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(damaged_histories())
def test_damaged_histories_fold_alike_in_both_languages(python, typescript, deliveries):
    ours, theirs = python.fold(deliveries), typescript.fold(deliveries)

    assert kinds(theirs) == kinds(ours)
    assert shown(theirs) == shown(ours)
    assert typescript.call("watch", deliveries)["live"]["connection"] == "live"
