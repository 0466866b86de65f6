"""Calling a user's function, sync or async, so that it can neither block nor stop the worker."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from stepwire.errors import ConfigurationError

R = TypeVar("R")


def check_arguments(option: str, function: Callable[..., Any], *names: str) -> None:
    """Raise `ConfigurationError`, naming `option`, unless `function` takes these arguments."""
    try:
        inspect.signature(function).bind(*names)
    except ValueError:  # a built-in may have no signature
        pass
    except TypeError:
        raise ConfigurationError(f"{option} must be a function of ({', '.join(names)}).") from None


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function's result. A sync one gets a thread, which a cancel leaves to finish."""
    call = partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        result = call()
    else:
        result = await _in_own_thread(call, f"stepwire-{getattr(function, '__name__', 'call')}")
    # An async function may also be behind a sync decorator.
    return await _awaited(result) if inspect.isawaitable(result) else result


async def _awaited(result: Awaitable[R]) -> R:
    try:
        return await result
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"The function raised {error!r}") from None


async def _in_own_thread(call: Callable[[], R], name: str) -> R:
    """A pool would let blocked calls starve the rest, and would hold up the process's exit."""
    outcome: Future[R] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(call())
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:
            # On the event loop these would hang the caller, or stop the whole worker.
            outcome.set_exception(RuntimeError(f"The function raised {error!r}"))
        except BaseException as error:
            outcome.set_exception(error)

    context = contextvars.copy_context()
    # Before the thread starts, so that its outcome queues behind what it sends to the loop.
    awaited = asyncio.wrap_future(outcome)
    threading.Thread(target=context.run, args=(run,), name=name, daemon=True).start()
    return await awaited
