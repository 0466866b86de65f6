"""The adapters use only what the manual documents, so an outsider could have written them.

import-linter holds them to the public modules. This holds them to the documented members.
"""

import ast
import inspect
import re
from pathlib import Path

import stepwire
import stepwire_temporal
from stepwire_temporal import adapters
from tests.support import ROOT

MANUAL = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
RUN_TYPES = [
    stepwire_temporal.ActivityRun,
    stepwire_temporal.ActivityPolicy,
    stepwire_temporal.RunInput,
    stepwire_temporal.StateView,
    stepwire.AbortSignal,
    stepwire.AgentRun,
    stepwire.FencedState,
    stepwire.RemoteError,
    stepwire.Run,
    stepwire.SavedState,
    stepwire.SessionView,
    stepwire.Step,
    stepwire.Turn,
]


def members_of(kind):
    assigned = re.findall(r"self\.(\w+)(?:: .*)? = ", inspect.getsource(kind))
    return {*vars(kind), *inspect.get_annotations(kind), *assigned}


def undocumented_in(source):
    """The members of our classes that the source uses and the manual lacks, told by name."""
    code = " ".join(re.findall(r"`[^`\n]+`|members: \[[^]]+]", MANUAL))
    hidden = set().union(*map(members_of, RUN_TYPES)) - set(re.findall(r"\w+", code))
    return {
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and node.attr in hidden
        if not node.attr.endswith("__")  # any object has these
        if not (node.attr.startswith("_") and ast.unparse(node.value) in ("self", "super()"))
    }


def test_the_check_finds_a_hidden_member():
    source = "run.record.transcript, run._own, run.open_state, run.session.position"
    assert undocumented_in(source) == {"transcript", "_own", "open_state"}


def test_adapters_touch_only_documented_members():
    modules = Path(adapters.__file__).parent.rglob("*.py")
    found = {path.name: names for path in modules if (names := undocumented_in(path.read_text()))}
    assert found == {}
