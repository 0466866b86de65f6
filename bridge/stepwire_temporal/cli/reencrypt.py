"""`stepwire reencrypt`: rewriting what is stored, and saying when the old keys can go."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError

from stepwire.channel.connection import agent_connection
from stepwire.encryption import PLAIN, Keyring, Tally, key_id_of
from stepwire.errors import ChannelUnavailable, ConfigurationError, StepwireError
from stepwire.failures import redact
from stepwire.ledger import Ledger
from stepwire.ledger.reencryption import key_in_use, scan_ledger
from stepwire.relay.reencryption import scan_store, scan_through_relay
from stepwire.relay.stores import open_store
from stepwire.relay.stores.base import NoStore, StoreInUse, StoreUnavailable
from stepwire.sessions.feeds.ledger_check import LedgerCheck
from stepwire.settings import Settings
from stepwire_temporal.cli.running import set_up_logging
from stepwire_temporal.cli.terminal import one_line
from stepwire_temporal.gateway.own_relay import store_beside
from stepwire_temporal.runs.apps import quoted
from stepwire_temporal.runs.client import connect

Scan = Callable[[Keyring | None], AsyncGenerator[Tally]]
"""Goes through one store, and rewrites it if it is given keys."""

DONE, FAILED, NOT_YET = 0, 1, 3
_PASSES = 4
_PROGRESS_SECONDS = 10
_TEMPORAL_SECONDS = 10
_CLEAN_SINCE = "reencrypted"
"""The kind of the ledger's note of a key's id, and of when no other was last found in use."""


def run_reencrypt(store: str | None, queues: Sequence[str], *, dry_run: bool, stopped: bool) -> int:
    """Rewrite the ledger and the channel's store, and report. Returns the exit status."""
    set_up_logging()
    settings = Settings()
    if not (keyring := Keyring.from_settings(settings)):
        raise ConfigurationError(
            "Set STEPWIRE_ENCRYPTION_KEYS as the deployment has it: the new key, then the old."
        )

    async def run() -> int:
        await _require_ledger(settings, None if dry_run or stopped else keyring)
        ledger = Ledger(settings.ledger, keyring, read_only=dry_run)
        scans: dict[str, Scan] = {"The ledger": partial(scan_ledger, ledger.database)}
        try:
            if scan := await _require_store(settings, store):
                scans["The channel's store"] = scan
            if not dry_run:
                return await _reencrypt(ledger, scans, keyring, queues)
            print(f"The first key's id is {keyring.first_id}.")
            for name, scan in scans.items():
                print(f"{name} has {by_key(await _one_pass(name, scan, None))}.")
            return DONE
        finally:
            await ledger.close()

    return asyncio.run(run())


def by_key(tally: Tally) -> str:
    """Such as "12 records: 10 with key 5f1c09aa, 2 not encrypted"."""
    counts = [
        f"{count:,} " + ("not encrypted" if key_id == PLAIN else f"with key {key_id}")
        for key_id, count in tally.found.most_common()
    ]
    return f"{tally.found.total():,} records: {', '.join(counts)}" if counts else "no records"


def missing_keys(tally: Tally, keyring: Keyring) -> list[str]:
    return sorted(tally.found.keys() - {PLAIN, *keyring.ids})


def has_outside_channel(settings: Settings) -> bool:
    """Whether the settings lead to a running service, and not to the store of `stepwire start`."""
    return bool(settings.relay_url or (settings.ably_api_key and not settings.key))


def store_scan(settings: Settings, url: str | None) -> Scan | None:
    """The way to the channel's store: by its URL, or through its relay. None for hosted Ably."""
    if url or not has_outside_channel(settings):
        return partial(_scan_store_at, url or store_beside(settings))
    access = settings.require_channel()
    return partial(scan_through_relay, access) if access.relay_url else None


async def _scan_store_at(url: str, to: Keyring | None) -> AsyncGenerator[Tally]:
    store = await open_store(url, read_only=to is None)
    try:
        async for tally in scan_store(store, to):
            yield tally
        if to is not None:
            await store.scrub()
    except StoreUnavailable as error:
        raise ChannelUnavailable(f"The channel's store is unavailable: {error}") from None
    finally:
        await store.close()


async def _require_ledger(settings: Settings, keyring: Keyring | None) -> None:
    """Raise unless this is the deployment's ledger, and its processes write with `keyring`."""
    ledger = Ledger(settings.ledger, read_only=True)
    try:
        if not await ledger.database.format():
            raise ConfigurationError(
                f"There is no ledger at {ledger.database.description}. "
                "Set STEPWIRE_LEDGER to the deployment's."
            )
        if has_outside_channel(settings):
            connection = agent_connection(settings.require_channel())
            try:
                await LedgerCheck(ledger, settings.ledger_name, connection.link).verify()
            finally:
                await connection.close()
        theirs = await key_in_use(ledger.database)
    finally:
        await ledger.close()
    if keyring and theirs not in (None, keyring.first_id):
        raise ConfigurationError(
            f"The first key here is {keyring.first_id}, but the process that started last writes "
            f"with {theirs or 'none'}, and may not be able to read it. Deploy this "
            "STEPWIRE_ENCRYPTION_KEYS everywhere first. If no process is running, pass --stopped."
        )


async def _require_store(settings: Settings, url: str | None) -> Scan | None:
    """A store that is passed over would make the old key seem free, so it has to be found."""
    if (scan := store_scan(settings, url)) is None:
        print("Hosted Ably is not rewritten. It holds plaintext, and needs no key.")
        return None
    try:
        async with aclosing(scan(None)) as tallies:
            await anext(tallies)
    except NoStore as error:
        error.add_note("Name it with --store, or set STEPWIRE_RELAY_URL to a running relay.")
        raise
    except StoreInUse:
        raise ConfigurationError(
            "A running relay has the store to itself. Leave out --store, and set "
            "STEPWIRE_RELAY_URL to that relay's or replica's address."
        ) from None
    return scan


async def _reencrypt(
    ledger: Ledger, scans: dict[str, Scan], keyring: Keyring, queues: Sequence[str]
) -> int:
    print(f"Rewriting with key {keyring.first_id}.", flush=True)
    faults: list[str] = []
    for name, scan in scans.items():
        rewritten = 0
        for _ in range(_PASSES):  # until one has found nothing to do
            tally = await _one_pass(name, _noting_finds(scan, ledger, keyring), keyring)
            rewritten += tally.rewritten
            if not _pending(tally, keyring):
                break
        print(f"{name} had {rewritten:,} rewritten, and has {by_key(tally)}.", flush=True)
        faults += (f"{name} has {fault}" for fault in _faults(tally, keyring))
    # Only a run that was not cut short leaves the note, so it also tells if this is still owed.
    key_id, _, since = (await ledger.metadata.get(_CLEAN_SINCE) or "").partition(" ")
    if key_id != keyring.first_id:
        await ledger.purge()
    if faults:
        print(*faults, "Keep every key.", sep="\n")
        return FAILED
    if key_id != keyring.first_id:
        since = datetime.now(UTC).isoformat()
        await ledger.metadata.put(_CLEAN_SINCE, f"{keyring.first_id} {since}")
    print("Workflow histories, backups and a database server's own logs are not rewritten.")
    if len(keyring.ids) == 1:
        return DONE
    return await _verdict(keyring, datetime.fromisoformat(since), queues)


def _noting_finds(scan: Scan, ledger: Ledger, keyring: Keyring) -> Scan:
    """A record with another key shows that workflows may have had that key until now."""

    async def noting(to: Keyring | None) -> AsyncGenerator[Tally]:
        is_noted = False
        async with aclosing(scan(to)) as tallies:
            async for tally in tallies:
                if _pending(tally, keyring) and not is_noted:
                    await ledger.metadata.put(_CLEAN_SINCE, "")
                    is_noted = True
                yield tally

    return noting


async def _one_pass(name: str, scan: Scan, to: Keyring | None) -> Tally:
    said_at = time.monotonic()
    async for tally in scan(to):
        if time.monotonic() - said_at > _PROGRESS_SECONDS:
            print(
                f"{name}: {tally.found.total():,} read, {tally.rewritten:,} rewritten", flush=True
            )
            said_at = time.monotonic()
    return tally


def _pending(tally: Tally, keyring: Keyring) -> int:
    """How many of the records were found in need of a rewrite that can be made."""
    return sum(tally.found[key_id] for key_id in (PLAIN, *keyring.ids[1:])) - tally.damaged


def _faults(tally: Tally, keyring: Keyring) -> list[str]:
    faults = [
        f"records with key {key_id}. Add that key to STEPWIRE_ENCRYPTION_KEYS."
        for key_id in missing_keys(tally, keyring)
    ]
    if tally.damaged:
        faults.append(f"{tally.damaged:,} damaged records, which their key does not open.")
    if _pending(tally, keyring):
        faults.append(
            "records that are locked, or that a process still writes with another key. "
            "Give every process this STEPWIRE_ENCRYPTION_KEYS, and run this again."
        )
    return faults


async def _verdict(keyring: Keyring, since: datetime, queues: Sequence[str]) -> int:
    old = ", ".join(keyring.ids[1:])
    try:
        client = await asyncio.wait_for(connect(), _TEMPORAL_SECONDS)
        running, closed = await _old_workflows(client, keyring, since, queues)
        request = DescribeNamespaceRequest(namespace=client.namespace)
        namespace = await client.workflow_service.describe_namespace(request)
    except (StepwireError, RPCError, TimeoutError) as error:
        cause = one_line(redact(str(error))) or "It does not answer."
        print(f"Keep {old} for now: Temporal cannot be asked which workflows need it. {cause}")
        return NOT_YET
    if not (running or closed):
        print(f"You can remove {old} from STEPWIRE_ENCRYPTION_KEYS. Older backups still need it.")
        return DONE
    hours = namespace.config.workflow_execution_retention_ttl.seconds / 3600
    print(
        f"Keep {old} for now: Temporal has {running:,} running and {closed:,} closed workflows "
        f"that may need it. It forgets each {hours:g} hours after its close. Then run this again."
    )
    return NOT_YET


async def _old_workflows(
    client: Client, keyring: Keyring, since: datetime, queues: Sequence[str]
) -> tuple[int, int]:
    """The numbers of the running and the closed. A suspended run's answer reads a closed one."""
    names = ", ".join(map(quoted, queues))
    scope = f" AND TaskQueue IN ({names})" if queues else ""

    def is_old(workflow: WorkflowExecution) -> bool:
        # One that continues as new keeps its memo as it was encrypted.
        memo = workflow.raw_info.memo.fields.values()
        has_old_memo = any(key_id_of(payload.data) in keyring.ids[1:] for payload in memo)
        return workflow.start_time <= since or has_old_memo

    running = 0
    async for workflow in client.list_workflows(f"ExecutionStatus = 'Running'{scope}"):
        running += is_old(workflow)
    query = f"ExecutionStatus != 'Running' AND StartTime <= '{since.isoformat()}'{scope}"
    return running, (await client.count_workflows(query)).count
