"""Refusing a patch that cannot reach the app, because the app runs in other processes."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from stepwire.errors import ConfigurationError

Changes = list[tuple[object, object]]
"""Targets, each with the name or key in it that is patched."""


class _Guard(NamedTuple):
    app: str
    misses_variable: Callable[[str], bool]


# What these define is of no use to an app: pytest and its plugins, the kit, and a test's clients.
_TESTS_PACKAGES = ("_pytest", "pytest", "stepwire_temporal.testing", "stepwire.sessions.client")
_guards: list[_Guard] = []
_in_force: dict[object, Changes] = {}  # by the `MonkeyPatch`, or mock's patcher, that made them


@contextmanager
def refusing_patches(app: str, misses_variable: Callable[[str], bool]) -> Iterator[None]:
    """Raise if a patch is in force now, or is made within the block. Needs `watching_patches`."""
    guard = _Guard(app, misses_variable)
    for changes in _in_force.values():
        _check(guard, [change for change in changes if change[0] is not os.environ])
    _guards.append(guard)
    try:
        yield
    finally:
        _guards.remove(guard)


@contextmanager
def watching_patches(monkeypatch: type) -> Iterator[None]:
    """Check and remember each patch that pytest's `monkeypatch` class or `unittest.mock` makes."""
    patcher, dict_patcher = type(mock.patch("os.sep")), mock.patch.dict
    making: list[tuple[type, str, Callable[..., Changes]]] = [
        *((monkeypatch, name, _argument) for name in ("setattr", "delattr", "setitem", "delitem")),
        (patcher, "__enter__", lambda patch: [(patch.getter(), patch.attribute)]),
        *((dict_patcher, name, _entries) for name in ("__enter__", "start")),
    ]
    undoing = [(monkeypatch, "undo"), (patcher, "__exit__"), (dict_patcher, "__exit__")]
    wrappers = [(kind, name, _checking(getattr(kind, name), read)) for kind, name, read in making]
    wrappers += [(kind, name, _forgetting(getattr(kind, name))) for kind, name in undoing]
    for kind, name, wrapper in wrappers:
        setattr(kind, name, wrapper)
    try:
        yield
    finally:
        for kind, name, wrapper in wrappers:
            setattr(kind, name, wrapper.__wrapped__)


def _checking(method: Any, read_changes: Callable[..., Changes]) -> Any:
    @functools.wraps(method)
    def patch(self: object, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        changes = read_changes(self, *args, **kwargs)
        for guard in _guards:
            _check(guard, changes)
        result = method(self, *args, **kwargs)
        _in_force.setdefault(self, []).extend(changes)
        return result

    return patch


def _forgetting(method: Any) -> Any:
    @functools.wraps(method)
    def undo(self: object, *args: Any) -> Any:
        _in_force.pop(self, None)
        return method(self, *args)

    return undo


def _argument(_: object, *args: Any, **kwargs: Any) -> Changes:
    target = args[0] if args else kwargs.get("target", kwargs.get("dic"))
    if isinstance(target, str):
        return [target.rpartition(".")[::2]]
    return [(target, args[1] if len(args) > 1 else kwargs.get("name"))]


def _entries(patcher: Any) -> Changes:
    target = os.environ if patcher.in_dict == "os.environ" else patcher.in_dict
    return [(target, key) for key in patcher.values]


def _check(guard: _Guard, changes: Changes) -> None:
    __tracebackhide__ = True
    for target, name in changes:
        if target is os.environ:
            is_missed = guard.misses_variable(str(name))
            what, remedy = f"variable {name}", "Set it in the stack's env="
        else:
            owner = _name_of(target)
            is_missed = not owner.startswith(_TESTS_PACKAGES)
            what, remedy = f"patch of {owner}.{name}", "Give the stack in_process=True"
        if is_missed:
            raise ConfigurationError(
                f"The {what} cannot reach {guard.app}, which runs in other processes. {remedy}. "
                "If it is meant for the test's own process, give the stack local_patches=True."
            )


def _name_of(target: object) -> str:
    if isinstance(target, str):
        return target
    if inspect.ismodule(target):
        return target.__name__
    kind = target if inspect.isclass(target) else type(target)
    return f"{kind.__module__}.{kind.__name__}"
