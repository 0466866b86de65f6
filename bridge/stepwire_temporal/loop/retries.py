"""When a model call is tried again: a few times after a fault, and for longer in an outage.

A Temporal policy cannot tell the two apart. So by default the activity gets a generous one, and
each attempt reads from the log how the earlier ones went, and says whether another should follow.
"""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from stepwire.errors import RunCancelled
from stepwire.failures import first_error, publishable
from stepwire.fold.run import Attempt
from stepwire.sessions.agent.step import Step
from stepwire_temporal.loop.adapter import LoopOptions
from stepwire_temporal.models.errors import ModelError
from stepwire_temporal.models.fallback import LONGEST_DELAY, is_outage
from stepwire_temporal.runs.activity import ActivityRun
from stepwire_temporal.runs.context import step_id_for
from stepwire_temporal.runs.failures import as_failure

DEFAULT_RETRY = RetryPolicy(
    initial_interval=timedelta(seconds=1),
    maximum_interval=timedelta(seconds=15),
    maximum_attempts=20,
)

_FAULT_ATTEMPTS = 3
_OUTAGE_SECONDS = 120
_JITTER = 0.25
_REASON_LENGTH = 200
_INTERRUPTED = (
    f"The model call was interrupted {_FAULT_ATTEMPTS} times: "
    "it timed out, or its worker stopped responding."
)


@contextmanager
def limiting_faults(options: LoopOptions, run: ActivityRun | None = None) -> Iterator[None]:
    """Around an activity's work: under the default policy, make its third fault final.

    Args:
        run: Give it if the activity waits out outages. Those, and shutdowns, then do not count.
    """
    if options.retry is not None:
        yield
        return
    earlier = run.record.steps.get(step_id_for(run.invocation_id), []) if run else []
    if sum(attempt.end is None for attempt in earlier) >= _FAULT_ATTEMPTS:
        raise ApplicationError(_INTERRUPTED, type="Interrupted", non_retryable=True)
    shutdowns = sum(each.end.shutdown for each in earlier if each.end)
    faults = activity.info().attempt - len(_waits(earlier)) - shutdowns
    try:
        yield
    except RunCancelled:
        raise
    except Exception as error:
        if faults < _FAULT_ATTEMPTS or (run and is_outage(first_error(error))):
            raise
        failure = as_failure(error, final=True)
        if not failure.non_retryable:  # it had been reported already
            failure = ApplicationError(failure.message, type=failure.type, non_retryable=True)
        raise failure from None


@asynccontextmanager
async def recording_shutdown(step: Step) -> AsyncIterator[None]:
    """Around a model call: if its worker shuts down, say so in the log, since that is no fault."""
    try:
        yield
    except asyncio.CancelledError:
        details = activity.cancellation_details()
        if details and details.worker_shutdown and not step.abort_signal.aborted:
            step.announce_shutdown()
            await step.end("failed")
        raise


@contextmanager
def waiting_out_outages(options: LoopOptions, run: ActivityRun, step: Step) -> Iterator[None]:
    """Around a model call: limit its silence, and after an outage set the wait and announce it."""
    seconds, began = options.silence_timeout.total_seconds(), time.monotonic()
    step.limit_silence(
        seconds, lambda: ModelError(f"The model was silent for {seconds:g} s", outage=True)
    )
    try:
        yield
    except Exception as raised:
        error = first_error(raised)
        if not (isinstance(error, ModelError) and is_outage(error)):
            raise
        info = activity.info()
        policy = info.retry_policy or DEFAULT_RETRY
        if options.retry is None:
            waits = _waits(run.record.steps[step.id])
            wait = default_wait(error.retry_after, waits, time.monotonic() - began)
        else:
            wait = error.retry_after or _back_off(policy, info.attempt)
        if wait is None or _is_last(policy, info.attempt):
            error.retryable = False
            if error.retry_after and error.retry_after > LONGEST_DELAY:
                minutes = math.ceil(error.retry_after / timedelta(minutes=1))
                error.args = (f"{error}. It asks for a wait of {minutes:,} minutes",)
        else:
            error.retry_after = wait
            step.announce_retry(publishable(str(error))[:_REASON_LENGTH], wait)
        raise


def default_wait(
    asked: timedelta | None, waits: Sequence[float], attempt_seconds: float
) -> timedelta | None:
    """How long to wait in an outage, or None if it has lasted too long.

    Args:
        asked: The provider's delay.
        waits: The seconds of each wait so far.
        attempt_seconds: How long the attempt that has just failed took, as in silence.
    """
    if (waits and sum(waits) + attempt_seconds >= _OUTAGE_SECONDS) or (
        asked and asked > LONGEST_DELAY
    ):
        return None
    # The jitter keeps the runs that one outage hit from all coming back at once.
    own = _back_off(DEFAULT_RETRY, len(waits) + 1) * (1 + random.random() * _JITTER)
    return max(own, asked or own)


def _waits(attempts: Sequence[Attempt]) -> list[float]:
    ends = (attempt.end for attempt in attempts)
    return [end.retry_after / 1000 for end in ends if end and end.retry_after is not None]


def _back_off(policy: RetryPolicy, attempt: int) -> timedelta:
    """Temporal's own wait after this attempt."""
    first = policy.initial_interval.total_seconds()
    longest = policy.maximum_interval.total_seconds() if policy.maximum_interval else 100 * first
    factor = policy.backoff_coefficient ** min(attempt - 1, 100)
    return timedelta(seconds=min(first * factor, longest))


def _is_last(policy: RetryPolicy, attempt: int) -> bool:
    final_types = policy.non_retryable_error_types or ()
    return 0 < policy.maximum_attempts <= attempt or ModelError.__name__ in final_types
