"""What all the guests of one policy share."""

import os
from pathlib import Path
from typing import Any

import httpx

from stepwire.redaction import secrets_in
from stepwire_temporal.sandbox.broker.rules import Loan
from stepwire_temporal.sandbox.guest import Guest
from stepwire_temporal.sandbox.identity import new_placeholder
from stepwire_temporal.sandbox.jail.bubblewrap import Jail
from stepwire_temporal.sandbox.jail.files import Snapshot
from stepwire_temporal.sandbox.policy import Policy


class Host:
    """Reads the secrets, copies the project's files and finds bubblewrap, so it blocks."""

    def __init__(self, policy: Policy, project: Path, *, sources: bool) -> None:
        self._policy = policy
        self._project = project
        self._secrets = policy.read_secrets()
        withheld = {*self._secrets.values(), *secrets_in(os.environ)}
        snapshot = Snapshot(project, policy.files.read, sources=sources, secrets=withheld)
        self._jail = Jail(snapshot, policy.limits)
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None))

    async def launch(self, program: str, **settings: Any) -> Guest:
        """A new guest that runs a module of `inside`, with placeholders of its own."""
        loans = {
            name: Loan(name, credential, self._secrets[name], new_placeholder())
            for name, credential in self._policy.credentials.items()
        }
        module = f"{__package__}.inside.{program}"
        guest = Guest(self._jail, module, self._policy, loans, self._transport)
        await guest.start({"project": str(self._project), **settings})
        return guest
