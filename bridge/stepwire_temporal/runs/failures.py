"""Between our errors and Temporal's failures."""

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import workflow
from temporalio.exceptions import (
    ApplicationError,
    ApplicationErrorCategory,
    FailureError,
    TimeoutError,
)

from stepwire.errors import ConfigurationError, InvalidInput, RunCancelled, RunClosed
from stepwire_temporal.runs.contracts import RUN_CANCELLED

_SILENT_WORKER = (
    "The worker stopped responding (heartbeat timeout). "
    "It died, or async code made a blocking call."
)
_IN_DOUBT = "Its work may have taken effect."


@contextmanager
def final_errors() -> Iterator[None]:
    """In an activity: mark those of our errors that no retry can mend."""
    try:
        yield
    except RunCancelled as error:
        raise run_cancelled(str(error)) from None
    except (RunClosed, InvalidInput, ConfigurationError) as error:
        raise ApplicationError(str(error), type=type(error).__name__, non_retryable=True) from None


def run_cancelled(message: str) -> ApplicationError:
    benign = ApplicationErrorCategory.BENIGN  # or Temporal would log a traceback for each Stop
    return ApplicationError(message, type=RUN_CANCELLED, non_retryable=True, category=benign)


def root_cause(error: BaseException) -> BaseException:
    """What went wrong, under Temporal's wrappers for activities and child workflows."""
    while isinstance(error, FailureError) and error.cause:
        if isinstance(error, ApplicationError | TimeoutError):
            break
        error = error.cause
    return error


def is_run_cancelled(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_run_cancelled, error.exceptions))
    cause = root_cause(error)
    return isinstance(cause, ApplicationError) and cause.type == RUN_CANCELLED


def describe(error: BaseException) -> str:
    """A failure in one line, for viewers or for the model."""
    cause = root_cause(error)
    if isinstance(cause, TimeoutError):
        if cause.type and cause.type.name == "HEARTBEAT":
            return f"{_SILENT_WORKER} {_IN_DOUBT}"
        return f"The step timed out. {_IN_DOUBT}"
    if isinstance(cause, FailureError):
        return cause.message or repr(cause)
    return f"{type(cause).__name__}: {cause}".removesuffix(": ")


def workflow_will_retry(error: BaseException) -> bool:
    """Whether Temporal will run this workflow again if `error` fails it."""
    info = workflow.info()
    policy = info.retry_policy
    if policy is None or 0 < policy.maximum_attempts <= info.attempt:
        return False
    if isinstance(error, ApplicationError):
        final_types = policy.non_retryable_error_types or ()
        return not (error.non_retryable or error.type in final_types)
    return workflow.is_failure_exception(error)
