"""An app's default name: one for each app, however and wherever it is loaded."""

import copy
import importlib
import pickle
import runpy
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from stepwire import ConfigurationError
from stepwire_temporal import Agent
from stepwire_temporal.app import as_app
from stepwire_temporal.cli.loading import load_app
from stepwire_temporal.sandbox import sandboxed_graph

PATH = [*sys.path]
AGENT = 'from stepwire_temporal import Agent\nagent = Agent("openai/scripted")\n'
GRAPH = """
from langgraph.graph import END, START, MessagesState, StateGraph
agent = StateGraph(MessagesState).add_edge(START, END).compile()
"""
DURABLE = f"{GRAPH}\nfrom stepwire_temporal.langgraph import durable\nagent = durable(agent)\n"
WORKFLOW = """
from temporalio import workflow
from stepwire import Invocation
from stepwire_temporal import App

@workflow.defn(name="agent")
class Chat:
    @workflow.run
    async def run(self, invocation: Invocation) -> None: ...

agent = App(workflow=Chat)
"""


@pytest.fixture
def write(tmp_path):
    def write_file(path, text=AGENT):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    return write_file


@pytest.fixture
def process_in(tmp_path):
    """A block with its own working directory, which forgets what it imported from the test."""

    @contextmanager
    def block(folder):
        path = tmp_path / folder
        with pytest.MonkeyPatch.context() as patch:
            # Loading an example leaves its folder on the path, and its modules imported.
            patch.setattr(sys, "path", [*PATH])
            for name in ("api", "desk", "support"):
                patch.delitem(sys.modules, name, raising=False)
            before = set(sys.modules)
            patch.chdir(path)
            patch.syspath_prepend(path)
            try:
                yield
            finally:
                for name in set(sys.modules) - before:
                    if any(str(root) in repr(sys.modules[name]) for root in (tmp_path, path)):
                        del sys.modules[name]

    return block


@pytest.fixture
def loaded(process_in):
    def name_of_loaded(folder, spec="desk:agent", **options):
        with process_in(folder):
            return name(load_app(spec, **options))

    return name_of_loaded


def name(app):
    return as_app(app).identity.name


@pytest.mark.extended
@pytest.mark.parametrize("source", [AGENT, GRAPH, DURABLE, WORKFLOW], ids=range(4))
def test_the_name_is_the_same_however_the_app_is_loaded(write, loaded, process_in, source):
    script = write("support/desk.py", source)
    write("support/api.py", "from desk import agent as imported")
    write("hr/desk.py", source)

    names = {
        loaded("support"),
        loaded("support", task_queue="other"),
        loaded("support", "api:imported"),
        loaded(".", "support.desk:agent"),
        loaded("hr", f"{script}:agent"),
    }
    with process_in("support"):
        names.add(name(importlib.import_module("api").imported))
    script.write_text(f"{source}\nfound = name(agent)")
    names.add(runpy.run_path(str(script), {"name": name}, "__main__")["found"])

    assert names == {"support/desk:agent"}
    assert loaded("hr") == "hr/desk:agent"
    assert loaded("hr", name="people") == "people"


def test_a_graph_keeps_its_name_in_a_sandbox(write, loaded, process_in):
    write("support/desk.py", GRAPH)
    policy = write("sandbox.toml", "")
    with process_in("support"):
        assert name(sandboxed_graph("desk:agent", policy)) == "support/desk:agent"
        assert name(sandboxed_graph("desk:agent", policy, name="help")) == "help"
    assert loaded(".", "support/desk.py:agent", sandbox=policy) == "support/desk:agent"


@pytest.mark.parametrize(
    "folder",
    [
        "support/releases/20260114093000",
        "support/releases/42",
        "support/releases/b",
        "support/release-7/src",
        "support/2026-01-14T09-30-00Z",
        "support/3f9c2ab",
        "support/v2",
        "support/blue",
        "support/current",
        "support/deploys/7",
        "support/0b8f5a3e-6c1d-4e7a-9f20-5d3c8a1b7e64/app",
        "support-1.4.2",
        "Support_build_118",
    ],
)
def test_a_release_folder_is_not_part_of_the_name(write, loaded, folder):
    write(f"{folder}/desk.py")
    assert loaded(folder) == "support/desk:agent"


def test_a_project_is_named_by_its_pyproject_in_any_folder(write, loaded):
    write("anywhere/pyproject.toml", '[project]\nname = "Help_Desk"')
    write("anywhere/src/desk.py")
    assert loaded("anywhere/src") == "help-desk/desk:agent"


def test_apps_that_look_alike_are_told_apart(write, loaded):
    names = []
    for project in ("support", "hr", "tenant-1", "tenant-2"):
        write(f"{project}/pyproject.toml", '[project]\nname = "agent"')  # as a template left it
        write(f"{project}/src/bot/__init__.py", "")
        names.append(loaded(".", f"{write(f'{project}/src/bot/desk.py')}:agent"))
    assert names == [f"{each}/bot/desk:agent" for each in ("support", "hr", "tenant-1", "tenant-2")]


def test_apps_of_one_file_or_one_factory_are_told_apart(write, process_in):
    write(
        "shop/factory.py",
        "from stepwire_temporal import Agent\n"
        "def make(instructions): return Agent('m', instructions)\n"
        "def the_only_one(): return Agent('m')\n",
    )
    write(
        "shop/desk.py",
        "from dataclasses import replace\n"
        "from factory import make, the_only_one\n"
        "support, hr = make('Help.'), make('Hire.')\n"
        "sales = replace(support, instructions='Sell.')\n"
        "by_country = {country: make(country) for country in ('no', 'se')}\n"
        "single = the_only_one()\n",
    )
    with process_in("shop"):
        desk = importlib.import_module("desk")
        apps = [desk.support, desk.hr, desk.sales, *desk.by_country.values(), desk.single]
        assert [name(app) for app in apps] == [
            "shop/desk:support",
            "shop/desk:hr",
            "shop/desk:sales",
            "shop/desk:by_country.no",
            "shop/desk:by_country.se",
            "shop/factory:the_only_one",
        ]


def with_tools(instructions, *tools):
    functions = "".join(f'@tool\ndef {name}():\n    "Look."\n' for name in tools)
    listed = ", ".join(tools)
    return (
        f"from stepwire_temporal import Agent, tool\n{functions}"
        f"agent = Agent('m', {instructions!r}, [{listed}])\n"
    )


def own_workflow(activity):
    return WORKFLOW.replace("agent = App(workflow=Chat)", f"def {activity}(): ...\n") + (
        f"agent = App(workflow=Chat, activities=[{activity}])"
    )


@pytest.fixture
def identity(write, process_in):
    def identity_of(file, source, variable="agent"):
        file = write(file, source)
        with process_in(file.parent):
            return load_app(f"{file}:{variable}").identity

    return identity_of


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("acme/agent-1", "acme/agent-2"),
        ("new-customers", "old-customers"),
        ("blue-team", "green-team"),
        ("acme/agents", "acme/backend"),
        ("tenants/1001", "tenants/1002"),
        ("tenants/1000001", "tenants/1000002"),
        ("home/ann/app", "home/bob/app"),
    ],
)
def test_one_file_in_two_neighbouring_folders_is_two_apps(identity, first, second):
    assert not identity(f"{first}/desk.py", AGENT).matches(identity(f"{second}/desk.py", AGENT))


SUPPORT = "You are a helpful assistant for our shop. Track orders and refund broken goods."
HR = "You are a helpful assistant for our staff. Explain payslips and book holidays."
MANUAL = " ".join(f"rule{number}" for number in range(300))


@pytest.mark.parametrize(
    ("first", "second", "is_one_app"),
    [
        (with_tools(SUPPORT, "refund"), with_tools(HR, "salary"), False),
        (with_tools(SUPPORT, "search", "refund"), with_tools(HR, "search", "salary"), False),
        (with_tools("Be brief.", "refund"), with_tools("Be brief.", "salary"), False),
        (with_tools(SUPPORT), with_tools(HR), False),
        (with_tools("You are SUPPORT"), with_tools("You are HR"), False),
        (own_workflow("refund"), own_workflow("salary"), False),
        (with_tools(SUPPORT, "refund"), with_tools("Rewritten.", "refund", "track"), True),
        (with_tools(SUPPORT, "search", "refund"), with_tools(SUPPORT, "search", "repay"), True),
        (with_tools(SUPPORT), with_tools(SUPPORT.replace("refund", "replace"), "track"), True),
        (with_tools(MANUAL), with_tools(f"{SUPPORT} {MANUAL[:1500]}"), True),
        (with_tools(""), with_tools(SUPPORT), True),
        (own_workflow("refund"), WORKFLOW, True),
    ],
    ids=range(12),
)
def test_two_images_with_one_path_are_told_apart_by_what_they_hold(
    identity, image, first, second, is_one_app
):
    one, other = identity(image() / "desk.py", first), identity(image() / "desk.py", second)

    assert one.name == other.name == "desk:agent"
    assert one.matches(other) == other.matches(one) == is_one_app


def test_a_named_project_may_change_everything(identity):
    before = identity("shop/v1/desk.py", with_tools(SUPPORT, "refund"))
    assert before.matches(identity("shop/v2/desk.py", with_tools(HR, "salary")))


@pytest.mark.parametrize("source", [with_tools(SUPPORT, "refund"), GRAPH, WORKFLOW], ids=range(3))
def test_a_renamed_file_is_the_same_app(identity, source):
    assert identity("shop/desk.py", source).matches(identity("shop/other.py", source))


FACTORY = """
from stepwire_temporal import Agent, tool
def make(database="main", instructions="Help."):
    @tool
    def look():
        "Look."
        return database
    return Agent("m", instructions, [look])
"""


@pytest.mark.parametrize(
    ("first", "second", "is_one_app"),
    [
        ("make()", "make()", True),
        ("make({'url': 'a'})", "make({'url': 'a'})", True),
        ("make({'url': 'a'})", "make({'url': 'b'})", False),
        ("make()", "make(instructions='Hire.')", False),
        ("make(object())", "make(object())  # another", False),
    ],
)
def test_a_factory_makes_one_app_of_the_same_arguments(write, identity, first, second, is_one_app):
    write("shop/factory.py", FACTORY)
    worker = identity("shop/desk.py", f"from factory import make\nagent = {first}")
    gateway = identity("shop/site_.py", f"from factory import make\nserved = {second}", "served")
    assert worker.matches(gateway) == is_one_app


def test_graphs_of_one_project_are_two_apps_whatever_their_nodes(identity):
    assert not identity("shop/desk.py", GRAPH).matches(identity("shop/hr.py", f"{GRAPH}# HR"))


def test_a_copy_that_answers_alike_keeps_the_name(write, process_in):
    write("shop/desk.py")
    with process_in("shop"):
        agent = importlib.import_module("desk").agent
        copies = [
            replace(agent, authorize=print, task_queue="other"),
            copy.deepcopy(agent),
            pickle.loads(pickle.dumps(agent)),
        ]
        assert {name(each) for each in copies} == {"shop/desk:agent"}
        assert name(replace(agent, instructions="Hire.")) != "shop/desk:agent"


@pytest.mark.parametrize("given", ["", " support", "two\nlines", "x" * 201, 7])
def test_a_name_is_one_short_line(given):
    with pytest.raises(ConfigurationError, match="name must be one line of 1 to 200 characters"):
        Agent("m", name=given)
