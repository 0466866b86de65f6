"""An app's default name: one for each app, however and wherever it is loaded."""

import importlib
import runpy
import sys
from contextlib import contextmanager

import pytest

from stepwire import ConfigurationError
from stepwire_temporal import Agent
from stepwire_temporal.app import as_app
from stepwire_temporal.cli.loading import load_app
from stepwire_temporal.sandbox import sandboxed_graph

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
MOUNTING = """
from desk import agent as imported
from stepwire import Settings
from stepwire_temporal import Gateway
settings = Settings(relay_url="http://127.0.0.1:9", key="app.key:" + "k" * 32)
gateway = Gateway(imported, allow_anonymous=True, settings=settings)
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
        before = set(sys.modules)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path / folder)
            patch.syspath_prepend(tmp_path / folder)
            try:
                yield
            finally:
                for name in set(sys.modules) - before:
                    if str(tmp_path) in repr(sys.modules[name]):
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


@pytest.mark.parametrize("source", [AGENT, GRAPH, DURABLE, WORKFLOW], ids=range(4))
def test_the_name_is_the_same_however_the_app_is_loaded(write, loaded, process_in, source):
    script = write("support/desk.py", source)
    write("support/api.py", MOUNTING)
    write("hr/desk.py", source)

    names = {
        loaded("support"),
        loaded("support", task_queue="other"),
        loaded("support", "api:imported"),
        loaded(".", "support.desk:agent"),
        loaded("hr", f"{script}:agent"),
    }
    with process_in("support"):
        names.add(importlib.import_module("api").gateway._backend._name)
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


@pytest.mark.parametrize("given", ["", " support", "two\nlines", "x" * 201, 7])
def test_a_name_is_one_short_line(given):
    with pytest.raises(ConfigurationError, match="name must be one line of 1 to 200 characters"):
        Agent("m", name=given)
