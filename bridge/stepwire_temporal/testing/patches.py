"""Refusing a patch that cannot reach the app, because the app runs in another process."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import pytest

from stepwire.errors import ConfigurationError
from stepwire_temporal.devtools.temporal import is_connection_setting
from stepwire_temporal.testing.stack import Stack, running_stacks

_TESTS_PACKAGES = ("_pytest", "pytest", "stepwire_temporal.testing", "stepwire.sessions.client")
_in_force: dict[object, list[tuple[object, object]]] = {}
"""For each `MonkeyPatch` and each of mock's patchers, the targets and names that it has changed."""


@contextmanager
def watching_patches() -> Iterator[None]:
    """Check each patch of `monkeypatch` and `unittest.mock` as it is made, and remember it."""
    patcher, dict_patcher = type(mock.patch("os.sep")), mock.patch.dict
    made: list[tuple[type, str, Callable[..., list[tuple[object, object]]]]] = [
        *((pytest.MonkeyPatch, name, _argument) for name in ("setattr", "delattr")),
        *((pytest.MonkeyPatch, name, _argument) for name in ("setitem", "delitem")),
        (patcher, "__enter__", lambda patch: [(patch.getter(), patch.attribute)]),
        *((dict_patcher, name, _entries) for name in ("__enter__", "start")),
    ]
    undone = [(pytest.MonkeyPatch, "undo"), (patcher, "__exit__"), (dict_patcher, "__exit__")]
    wrappers = [(kind, name, _checking(getattr(kind, name), read)) for kind, name, read in made]
    wrappers += [(kind, name, _forgetting(getattr(kind, name))) for kind, name in undone]
    for kind, name, wrapper in wrappers:
        setattr(kind, name, wrapper)
    try:
        yield
    finally:
        for kind, name, wrapper in wrappers:
            setattr(kind, name, wrapper.__wrapped__)


def check_patches(stack: Stack) -> None:
    """Before a stack starts. Its processes will inherit the environment, and nothing else."""
    for changes in _in_force.values():
        for target, name in changes:
            if target is not os.environ:
                _check(stack, target, name)


def _checking(method: Any, read_changes: Callable[..., list[tuple[object, object]]]) -> Any:
    @functools.wraps(method)
    def patch(self: object, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        changes = read_changes(self, *args, **kwargs)
        for stack in running_stacks:
            for target, name in changes:
                _check(stack, target, name)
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


def _argument(_: object, *args: Any, **kwargs: Any) -> list[tuple[object, object]]:
    target = args[0] if args else kwargs.get("target", kwargs.get("dic"))
    if isinstance(target, str):
        return [target.rpartition(".")[::2]]
    return [(target, args[1] if len(args) > 1 else kwargs.get("name"))]


def _entries(patcher: Any) -> list[tuple[object, object]]:
    target = os.environ if patcher.in_dict == "os.environ" else patcher.in_dict
    return [(target, key) for key in patcher.values]


def _check(stack: Stack, target: object, name: object) -> None:
    __tracebackhide__ = True
    if stack.in_process or stack.app is None or stack.local_patches:
        return
    if target is os.environ:
        # A stack sets these for itself, so the test's own values are for the test alone.
        is_own = name in stack.env or is_connection_setting(str(name))
        if is_own or not any(process.running for process in (*stack.workers, *stack.gateways)):
            return
        what, remedy = f"variable {name}", "Set it in the stack's env="
    elif _is_only_in_tests(target):
        return
    else:
        owner = target if isinstance(target, str) else getattr(target, "__name__", None)
        what = f"patch of {owner or type(target).__name__}.{name}"
        remedy = "Give the stack in_process=True"
    raise ConfigurationError(
        f"The {what} cannot reach {stack.app}, which runs in other processes. {remedy}. "
        "If it is meant for the test's own process alone, give the stack local_patches=True."
    )


def _is_only_in_tests(target: object) -> bool:
    """Whether it is pytest's, a plugin's or a client, or is defined in a test file."""
    kind = target if inspect.ismodule(target) or inspect.isclass(target) else type(target)
    module = getattr(kind, "__module__", kind.__name__)
    is_test_file = module.rpartition(".")[2].startswith(("test_", "conftest"))
    return module.startswith(_TESTS_PACKAGES) or (is_test_file and kind is target)
