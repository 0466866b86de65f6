"""Every command reads `.env`, and nothing else does."""

import asyncio
import subprocess
import sys

import pytest

from stepwire_temporal.devtools.servers import neutral_environment
from tests.e2e.cli.support import APP

DEFAULT_FILE = {"STEPWIRE_ENV_FILE": ""}
CHANNEL = "STEPWIRE_KEY=app.key:secret\nSTEPWIRE_RELAY_URL=http://127.0.0.1:1\n"
BAD_NAME = "STEPWIRE_LEDGER_NAME is 1 to 64"


@pytest.mark.parametrize(
    "arguments",
    [
        ["worker", APP],
        ["serve", APP, "--port=1", "--allow-anonymous"],
        ["tail", "chat"],
        ["export", "chat"],
        ["delete", "chat", "--yes"],
    ],
    ids=lambda arguments: arguments[0],
)
async def test_each_command_reads_it(refusal, tmp_path, arguments):
    settings = "STEPWIRE_LEDGER=sqlite:///ledger.db\nSTEPWIRE_LEDGER_NAME=not a name\n"
    (tmp_path / ".env").write_text(CHANNEL + settings)

    assert BAD_NAME in await refusal(*arguments, env=DEFAULT_FILE)


async def test_it_may_be_written_in_any_usual_way_and_the_environment_wins(
    start_stack, forked, tmp_path
):
    stack = await start_stack()
    lines = [
        f"\ufeffexport STEPWIRE_KEY='{stack.env['STEPWIRE_KEY']}'",
        "# The ledger",
        f'STEPWIRE_LEDGER = "sqlite:///{tmp_path}/café ledger.db"  # on this machine',
        "STEPWIRE_RELAY_URL=not a URL",
    ]
    (tmp_path / ".env").write_bytes("\r\n".join(lines).encode())

    env = DEFAULT_FILE | {"STEPWIRE_RELAY_URL": stack.relay.url}
    deletion = forked("delete", "chat", "--yes", env=env)

    assert (await deletion.wait(), deletion.log) == (0, "Deleted chat.\n")
    assert (tmp_path / "café ledger.db").exists()


async def test_a_file_that_cannot_be_read_is_named(refusal, tmp_path):
    (tmp_path / ".env").write_text(CHANNEL, encoding="utf-16")

    unreadable, absent = await asyncio.gather(
        refusal("export", "chat", env=DEFAULT_FILE),
        refusal("export", "chat", env={"STEPWIRE_ENV_FILE": "prod.env"}),
    )

    assert unreadable == "Error: Cannot read .env: save it as UTF-8 text."
    assert absent == "Error: STEPWIRE_ENV_FILE names prod.env, which is not a file."


async def test_the_test_kits_processes_do_not_read_it(start_stack, tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("STEPWIRE_LOG_FORMAT=neither\n")
    monkeypatch.chdir(tmp_path)

    assert (await start_stack()).relay.running


@pytest.mark.extended
def test_the_library_does_not_read_it(tmp_path):
    (tmp_path / ".env").write_text("STEPWIRE_LEDGER=sqlite:///from-the-file.db\n")
    program = """
from stepwire import Settings
from stepwire_temporal.models.litellm import preload
preload()
print(Settings().ledger)
"""
    env = {name: value for name, value in neutral_environment().items() if name != "LITELLM_MODE"}

    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env)

    assert output == b"None\n"
