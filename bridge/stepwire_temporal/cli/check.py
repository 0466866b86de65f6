"""`stepwire check`: testing each setting and connection, without changing anything."""

import asyncio
import io
import os
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, redirect_stderr, redirect_stdout, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from sqlalchemy import text
from temporalio.service import RPCError

from stepwire.channel.connection import agent_connection
from stepwire.encryption import PLAIN, Keyring, Tally
from stepwire.errors import ConfigurationError, StepwireError
from stepwire.failures import redact, with_notes
from stepwire.ledger import Ledger
from stepwire.ledger.database import Database
from stepwire.ledger.reencryption import key_in_use, scan_ledger
from stepwire.ledger.schema import FORMAT
from stepwire.limits import Limits
from stepwire.relay.stores.base import NoStore, StoreInUse
from stepwire.sessions.feeds.ledger_check import LedgerCheck
from stepwire.settings import Settings, relay_address
from stepwire_temporal import Agent, App
from stepwire_temporal.agent.per_run import is_per_run
from stepwire_temporal.agent.subagents import SubAgent
from stepwire_temporal.cli.loading import load, load_app
from stepwire_temporal.cli.reencrypt import (
    by_key,
    has_outside_channel,
    missing_keys,
    store_scan,
)
from stepwire_temporal.cli.running import set_up_logging
from stepwire_temporal.cli.services import export_traces
from stepwire_temporal.cli.terminal import inert, one_line
from stepwire_temporal.gateway.own_relay import relay_settings, store_beside
from stepwire_temporal.models.fallback import as_models
from stepwire_temporal.models.named import NamedModel
from stepwire_temporal.runs.apps import polling_as
from stepwire_temporal.runs.client import check_temporal, connect

_SECONDS = 6  # just over PostgreSQL's own limit on connecting, whose error says more
_SAMPLE_SECONDS = 0.5  # a relay that starts meanwhile waits a second for its SQLite file
_VARIABLES = [
    *(f"STEPWIRE_{name.upper()}" for name in Settings.model_fields if name != "ably_api_key"),
    *(f"STEPWIRE_LIMIT_{name.upper()}" for name in Limits.model_fields),
    *("STEPWIRE_ENV_FILE", "STEPWIRE_IMITATED_NAMESPACES"),
    *("STEPWIRE_LOG_FORMAT", "STEPWIRE_LOG_LEVEL"),
]
_MAY_WRITE = """
SELECT current_setting('transaction_read_only') = 'off',
    has_schema_privilege(current_schema(), 'CREATE'),
    has_table_privilege(to_regclass('stepwire_records'), 'INSERT')
"""


class Finding(NamedTuple):
    """One line of the report."""

    level: Literal["ok", "warn", "FAIL"]
    text: str


Check = AsyncIterator[Finding]


def run_check(
    spec: str | None, options: Mapping[str, Any], allow_anonymous: bool, store: str | None
) -> NoReturn:
    """Print the findings and exit, with status 1 if any is a failure."""

    async def check() -> NoReturn:
        app, report = None, {}
        if spec:  # first, since importing it may set variables
            app, report["app"] = _load(spec, options, allow_anonymous)
        if app and spec and not options["sandbox"]:
            report["model"] = await _collect(_models(load(spec, example=""), options["model"]))
        report |= await _connections(app, store)
        for subject, findings in report.items():
            for level, line in findings:
                print(f"{level:<5} {subject:<9} {one_line(redact(line))}", flush=True)
        # A thread may be stuck on a frozen server, and Python would wait for it.
        os._exit(any(each.level == "FAIL" for findings in report.values() for each in findings))

    asyncio.run(check())


async def _connections(app: App | None, store: str | None) -> dict[str, list[Finding]]:
    settings = Settings()
    report = {"settings": [*_settings(settings)], "key": [_key(settings)]}
    keyring = None
    with suppress(ConfigurationError):  # which is among the settings' findings
        keyring = Keyring.from_settings(settings)
    # Each with what to look at if it does not answer.
    checks = {
        "temporal": (_temporal(settings, app), "TEMPORAL_ADDRESS"),
        "ledger": (_ledger(settings, keyring), "STEPWIRE_LEDGER"),
    }
    if not has_outside_channel(settings):
        checks["store"] = (
            _store(settings, store, keyring),
            "--store" if store else "STEPWIRE_LEDGER",
        )
    elif report["key"][0].level != "FAIL":
        variable = "STEPWIRE_RELAY_URL" if settings.relay_url else "ABLY_API_KEY"
        checks["channel"] = (_channel(settings, None if store else keyring), variable)
        if store:
            checks["store"] = (_store(settings, store, keyring), "--store")
    found = await asyncio.gather(*(_collect(*each) for each in checks.values()))
    return report | dict(zip(checks, found, strict=True))


async def _collect(findings: Check, setting: str | None = None) -> list[Finding]:
    """All of a check's findings. With `setting`, the check needs the network and is timed."""
    found: list[Finding] = []

    async def run() -> None:
        try:
            async for finding in findings:
                found.append(finding)
        except Exception as error:
            failure = _failure(error)
            if (
                setting
                and not isinstance(error, ConfigurationError)
                and setting not in failure.text
            ):
                failure = Finding("FAIL", f"{failure.text.rstrip('.')}. Check {setting}.")
            found.append(failure)

    # Not cancelled when it is late, since its clean-up would wait for the same server.
    _, late = await asyncio.wait(
        [asyncio.create_task(run())], timeout=_SECONDS if setting else None
    )
    silence = Finding("FAIL", f"No answer in {_SECONDS} s. Check {setting}, and any firewall.")
    return [*found, silence] if late else found


def _failure(error: Exception) -> Finding:
    cause = str(error) if isinstance(error, StepwireError) else repr(error)
    return Finding("FAIL", with_notes(cause, error))


def _load(
    spec: str, options: Mapping[str, Any], allow_anonymous: bool
) -> tuple[App | None, list[Finding]]:
    output = io.StringIO()  # a traceback can quote a secret
    try:
        with redirect_stdout(output), redirect_stderr(output):
            app = load_app(spec, **options)
    except Exception as error:
        print(inert(redact(output.getvalue())), end="", file=sys.stderr, flush=True)
        return None, [_failure(error)]
    findings = [Finding("ok", f"{spec} loads, as {app.identity.name}.")]
    if app.authorize is None and allow_anonymous:
        findings.append(Finding("warn", "Anyone can use any session."))
    elif app.authorize is None:
        advice = "Give it one, or pass --authorize or --allow-anonymous here and to the gateway."
        findings.append(Finding("FAIL", f"It has no authorize function. {advice}"))
    return app, findings


async def _models(agent: object, override: str | None = None) -> Check:
    models = []
    if isinstance(agent, Agent) and not callable(agent.model_options):
        given: Any = override or agent.model
        models = [] if is_per_run(given) else as_models(given, agent.model_options)
    if not models:
        yield Finding("warn", "Not checked: the app's own code or framework chooses the model.")
    for model in models:
        if not isinstance(model, NamedModel):
            yield Finding("warn", f"Not checked: {type(model).__name__} is the app's own.")
        elif (missing := await model.missing_key()) is None:
            yield Finding("ok", f"{model.name} has its key, or needs none. It was not called.")
        elif missing.is_certain:
            yield Finding("FAIL", f"{model.name} has no key. Set {missing.variables}.")
        else:
            yield Finding("warn", f"{model.name} may need {missing.variables}.")
    tools = agent.tools if isinstance(agent, Agent) and not callable(agent.tools) else []
    for child in (tool for tool in tools if isinstance(tool, SubAgent)):
        async for level, line in _models(child.agent.options):
            yield Finding(level, f"Sub-agent {child.name}: {line}")


def _settings(settings: Settings) -> Iterator[Finding]:
    readers: list[Callable[[], object]] = [
        set_up_logging,
        Limits,
        lambda: Keyring.from_settings(settings),
        lambda: settings.origins,
        lambda: settings.public_relay_url and relay_address(settings.public_relay_url),
        lambda: export_traces("stepwire"),
    ]
    findings = []
    for read in readers:
        try:
            read()
        except ConfigurationError as error:
            findings.append(_failure(error))
    for name in sorted(os.environ.keys() - {*_VARIABLES}):
        if name.startswith("STEPWIRE_") and (near := get_close_matches(name, _VARIABLES, 1, 0.85)):
            findings.append(Finding("warn", f"Nothing reads {name}. Did you mean {near[0]}?"))
    yield from findings or [Finding("ok", "Limits, origins and logging are valid.")]


def _key(settings: Settings) -> Finding:
    try:
        if has_outside_channel(settings):
            settings.require_channel()
        else:
            relay_settings(settings)
    except ConfigurationError as error:
        return _failure(error)
    return Finding("ok", f"{'STEPWIRE_KEY' if settings.key else 'ABLY_API_KEY'} is well formed.")


async def _temporal(settings: Settings, app: App | None) -> Check:
    client = await connect(settings.model_copy(update={"encryption_keys": None}))
    address = client.service_client.config.target_host
    try:
        await check_temporal(client)
        yield Finding("ok", f"{address} has the namespace {client.namespace}.")
        if app:
            polls = await polling_as(client, app.task_queue, [app.identity])
            state = "has this app's workers" if polls else "is free"
            yield Finding("ok", f"The task queue {app.task_queue} {state}.")
    except RPCError as error:
        raise ConfigurationError(
            f"{address} answers: {error.message.rstrip('.')}. Check TEMPORAL_NAMESPACE, and "
            "TEMPORAL_API_KEY or the client certificate."
        ) from None


async def _ledger(settings: Settings, keyring: Keyring | None) -> Check:
    database = Database(settings.ledger, read_only=True)
    try:
        async for finding in _ledger_in(database, keyring):
            yield finding
    finally:
        await database.close()  # or SQLite's journal would stay behind


async def _ledger_in(database: Database, keyring: Keyring | None) -> Check:
    place, found = database.description, await database.format()
    if found > int(FORMAT):
        raise ConfigurationError(
            f"{place} has format {found}, and this stepwire reads up to {FORMAT}. Upgrade stepwire."
        )
    await _require_writable(database, found)
    if database.is_default:
        yield Finding("warn", "STEPWIRE_LEDGER is not set, so it is in the working directory.")
    if not found:
        yield Finding("ok", f"{place} has no ledger yet. The first start makes one.")
        return
    migration = f" The next start migrates it to {FORMAT}." if found < int(FORMAT) else ""
    yield Finding("ok", f"{place} has format {found}.{migration}")
    if keyring is not None:
        tally = await _sample(scan_ledger(database))
        if theirs := await key_in_use(database):
            tally.found[theirs] = tally.found[theirs] or 1
        yield _encryption(tally, keyring)


async def _require_writable(database: Database, found: int) -> None:
    place = database.description
    if database.url.drivername == "sqlite":
        if not _may_write(path := Path(database.url.database or "")) or not path.parent.is_dir():
            raise ConfigurationError(
                f"{place} cannot be written. Set STEPWIRE_LEDGER to a file in a writable directory."
            )
        return
    is_primary, may_create, may_insert = await database.run(
        lambda connection: connection.execute(text(_MAY_WRITE)).one()
    )
    if not is_primary:
        raise ConfigurationError(f"{place} is read-only. Set STEPWIRE_LEDGER to the primary.")
    if found < int(FORMAT) and not may_create:
        raise ConfigurationError(
            f"{place} lets this user make no tables. Grant CREATE on its schema."
        )
    if found and not may_insert:
        raise ConfigurationError(f"{place} does not let this user write. Use the tables' owner.")


def _may_write(file: Path) -> bool:
    """SQLite keeps its journal beside the file."""
    directory = next(each for each in file.absolute().parents if each.exists())
    return all(os.access(each, os.W_OK) for each in (file, directory) if each.exists())


async def _channel(settings: Settings, keyring: Keyring | None) -> Check:
    connection = agent_connection(settings.require_channel())
    try:
        await connection.link()
    except ConfigurationError as error:
        error.add_note(f"Check {'STEPWIRE_KEY' if settings.key else 'ABLY_API_KEY'}.")
        raise
    yield Finding("ok", f"{settings.require_channel().relay_url or 'Hosted Ably'} takes the key.")
    if keyring is not None and (scan := store_scan(settings, None)):
        try:
            yield _encryption(await _sample(scan(None)), keyring)
        except ConfigurationError as error:  # an older relay lacks the route, and works
            yield Finding("warn", f"Its store's keys were not checked. {error}")
    try:
        ledger = Ledger(settings.ledger, read_only=True)
        await ledger.database.format()
    except StepwireError:  # the ledger's own check reports it
        return
    try:
        await LedgerCheck(ledger, settings.ledger_name, connection.link).verify()
    finally:
        await ledger.close()
        await connection.close()


async def _store(settings: Settings, url: str | None, keyring: Keyring | None) -> Check:
    url = url or store_beside(settings)
    scan = store_scan(settings, url)
    assert scan, "It has a URL."
    try:
        tally = await _sample(scan(None))
    except NoStore as error:
        if url.startswith("sqlite:") and not _may_write(
            Path(url.removeprefix("sqlite:///")).expanduser()
        ):
            raise ConfigurationError(f"{error} Its directory cannot be written.") from None
        yield Finding("ok", f"{error} The first start makes one.")
    except StoreInUse:
        advice = "To check it, set STEPWIRE_RELAY_URL to that relay's or replica's address."
        yield Finding("warn", f"A running relay has the store to itself. {advice}")
    else:
        yield Finding("ok", "The channel's store opens.")
        if keyring is not None:
            yield _encryption(tally, keyring)


async def _sample(scan: AsyncGenerator[Tally]) -> Tally:
    """What a scan finds in a short time from its first page."""
    async with aclosing(scan) as tallies:
        tally, began = await anext(tallies), time.monotonic()
        while time.monotonic() - began < _SAMPLE_SECONDS and (later := await anext(tallies, None)):
            tally = later
    return tally


def _encryption(tally: Tally, keyring: Keyring) -> Finding:
    line = f"A sample has {by_key(tally)}."
    if missing := missing_keys(tally, keyring):
        return Finding("FAIL", f"{line} Add {', '.join(missing)} to STEPWIRE_ENCRYPTION_KEYS.")
    if keyring and any(tally.found[key_id] for key_id in (PLAIN, *keyring.ids[1:])):
        advice = f"`stepwire reencrypt` brings all under the first key, {keyring.first_id}."
        return Finding("warn", f"{line} {advice}")
    return Finding("ok", line)
