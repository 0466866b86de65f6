"""`Resource`: how to get something for a run, and how to give it back."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Generic, TypeVar

from stepwire.errors import ConfigurationError
from stepwire.options import Duration, checked

H = TypeVar("H")

_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


@dataclass(frozen=True)
class Lease:
    """One run's hold on one resource."""

    key: str
    """The same in every attempt to acquire or release, and safe in a file's name."""
    session: str
    run_id: str
    caller: str | None


@checked
@dataclass(frozen=True, eq=False)
class Resource(Generic[H]):
    """Something that a run's tools share, such as a shell. List it in `@tool(resources=...)`.

    Both functions may be repeated after a crash, so name what they make after `Lease.key`.

    Args:
        acquire: Returns a handle, as JSON data, with which any worker can use the resource.
        release: Gets that handle, or None if an acquisition began and left no record.
        timeout: For one attempt at either.
    """

    name: str
    _: KW_ONLY
    acquire: Callable[[Lease], Awaitable[H] | H]
    release: Callable[[Lease, H | None], object]
    timeout: Duration = timedelta(minutes=2)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ConfigurationError(
                f"A resource's name is 1 to 64 letters, digits, '_' and '-', not {self.name!r}."
            )
