"""Reads a provider's failure: its cause, whether another attempt may work, and when.

Statuses tell too little, and gateways and litellm change them, so much rests on the wording.
"""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Self

from stepwire.failures import redact
from stepwire_temporal.models.errors import About, ModelError, PromptTooLong, RequestRefused


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_LONGEST_DETAIL = 8000
_ECHO = _words(r"""['"]input\\?['"]:|input_value=""")  # what follows is the user's own words
_TRANSIENT_STATUSES = {408, 409, 424, 425, 429, 498, 499}
_CAUSE_BY_STATUS = {
    401: "The model provider rejected the API key",
    403: "The model provider denied access",
    404: "The model was not found",
    408: "The model timed out",
    429: "The model provider's rate limit was reached",
    529: "The model provider is overloaded",
}
# An error within a stream has no status of its own.
_STATUS_BY_CODE = {
    _words("overloaded|unavailable"): 529,
    _words("rate_limit|resource_exhausted"): 429,
    _words("authentication|invalid_api_key"): 401,
    _words("invalid_|_image|image_|policy"): 400,
}
_EMPTY_ACCOUNT = _words(
    r"insufficient[_ ](quota|balance|credits|funds)|credit balance is too low"
    r"|exceeded_current_quota|used all available credits|reached your specified .{,20}usage limits"
    r"|credits are depleted|billing_\w*(limit|error)"
)
_OUT_OF_QUOTA = _words("exceeded your current quota")  # Gemini says that of a rate limit too
_LASTING_CAUSES = {
    _words("LLM Provider NOT provided"): "The model is unknown: name it as provider/model",
    _words(r"api_key client option must be set|Missing credentials|Missing \w+ API Key"): (
        "The model provider's API key is missing"
    ),
    _words("API key not valid|Incorrect API key"): _CAUSE_BY_STATUS[401],
    _words("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER"): (
        "No secure connection to the model provider could be made"
    ),
    _words("UnsupportedProtocol|InvalidURL|LocalProtocolError|No module named"): (
        "The model request could not be made"
    ),
}
_NO_CONNECTION = _words("Connection error|Cannot connect|Server disconnected|ConnectError")
_TOO_LONG = _words(
    r"ContextWindowExceeded|context_length_exceeded|exceed_context_size|request_too_large"
    r"|maximum (context|prompt|model) length|(prompt|input) is too long|Request too large for"
    r"|exceeds? (the )?(model's )?(available )?context|input token count.{,30}exceeds"
    r"|exceeded model token limit|Input tokens exceed|reduce the length of the messages"
    r"|context length of only|longer than the model's context|max_tokens must be at least 1, got -"
)
_PROMPT_COUNT = _words(
    r"(\d+) in the messages|(\d+) of text input|(\d+) input tokens|n_prompt_tokens\W+(\d+)"
    r"|(?:resulted in|too long:|contains|context limit:|token count|request) \(?(\d+)"
)
_REQUESTED_COUNT = _words(r"requested:? (?:about )?(\d+)")  # may include room for the reply
_LIMIT = _words(
    r"(?:length is|length of(?: only)?|limit of|allowed|context size|token limit:|Limit) \(?(\d+)"
    r"|> (\d+)|(\d+) maximum context|n_ctx\W+(\d+)"
)
_ROOM_FOR_REPLY = _words(r"(\d+) in the (?:completion|output)|\d \+ (\d+) >|(\d+) output tokens")
# The first that matches decides.
_ABOUT: dict[About, re.Pattern[str]] = {
    "state": _words(
        r"signature|thinking`? blocks?|`(redacted_)?thinking`|reasoning[_ ](content|details|item)"
        r"|encrypted.content|'reasoning' item|Item with id|prefix.mismatch"
    ),
    "policy": _words(r"content.?(policy|filter|management)|usage policy|flagged|Exists Risk"),
    "files": _words(r"image|\bpdf\b|media.type|mime|multimodal|\bfile(_data)?\b|\bdocument\b"),
    "options": _words(
        r"UnsupportedParams|unsupported.(parameter|value)|unrecognized request argument"
        r"|temperature|top_[pk]|max_\w*tokens|reasoning.effort|tool.choice|response_format"
        r"|input_schema|invalid schema|support tools|--jinja|invalid.model|not a valid model"
    ),
}
# Local servers answer 500 to a prompt that they can never take.
_LASTING_500 = _words(r"image input is not supported|roles must alternate|--jinja|Jinja Exception")
_DURATION = _words(r"([\d.]+) ?(ms|milli|h|m|s)[a-z]*")
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
_DELAY_IN_WORDS = _words(
    rf"(?:retryDelay\W+|(?:again|retry) (?:in|after) )((?:{_DURATION.pattern})+)"
)
_DELAY_FIELD = _words(r"retry.after(?:_seconds)?\W+([\d.]+)")
_RESET_TIME = _words(r"X-RateLimit-Reset\W+(\d{13})")


class ProviderFailure(Exception):
    """A provider answered with an error, or its reply went wrong."""

    def __init__(
        self, message: str, status_code: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.headers = headers

    @classmethod
    def reported(cls, error: object) -> Self:
        """The failure that an error object within a stream stands for."""
        if not isinstance(error, dict):
            return cls(str(error))
        code = str(error.get("code"))
        kind = f"{code} {error.get('type')} {error.get('status')}"
        statuses = (status for words, status in _STATUS_BY_CODE.items() if words.search(kind))
        is_status = code.isdigit() and 400 <= int(code) < 600
        return cls(json.dumps(error), int(code) if is_status else next(statuses, None))


def explain(error: Exception, options: Mapping[str, Any], *, streaming: bool) -> ModelError:
    """Turn whatever an SDK, litellm or the connection raised into a `ModelError`.

    Args:
        options: Their secrets are masked.
        streaming: The provider had accepted the request.
    """
    text = " <- ".join(dict.fromkeys(map(_describe, _causes(error))))
    text = redact(text, options)[:_LONGEST_DETAIL]
    failure = _diagnose(error, _ECHO.split(text)[0], streaming)
    failure.detail = text
    failure.billed = streaming and failure.retryable
    return failure


def model_error(error: Exception, *, streaming: bool = False) -> ModelError:
    """What a provider's SDK or its connection raised, as a `ModelError`.

    Args:
        streaming: The provider had accepted the request.
    """
    return explain(error, {}, streaming=streaming)


def _describe(error: BaseException) -> str:
    """An SDK's text is only the provider's message. Its code and details are in the body."""
    body, said = getattr(error, "body", None), str(error)
    if isinstance(body, dict | list):
        said += f" {json.dumps(body, ensure_ascii=False, default=str)}"
    return f"{type(error).__name__}: {said}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """litellm and the SDKs wrap the error that has the facts. An earlier call's is no cause."""
    for _ in range(3):
        if error is not None and not isinstance(error, ModelError):
            yield error
            error = error.__cause__ or error.__context__


def _diagnose(error: Exception, text: str, streaming: bool) -> ModelError:
    status = getattr(error, "status_code", None)
    status = status if isinstance(status, int) else None
    delay = _delay(error, text)
    is_out_of_quota = _OUT_OF_QUOTA.search(text) and not (delay or "RESOURCE_EXHAUSTED" in text)
    if status == 402 or _EMPTY_ACCOUNT.search(text) or is_out_of_quota:
        return ModelError("The account at the model provider is out of credit", retryable=False)
    # A 429 is about length only if one request is more than a whole minute's allowance.
    if _TOO_LONG.search(text) and (status != 429 or "Request too large" in text):
        return _too_long(text)
    if status == 413:
        return PromptTooLong()
    for words, cause in _LASTING_CAUSES.items():
        if words.search(text):
            return ModelError(cause, retryable=False)
    if "Timeout" in type(error).__name__:
        return ModelError(_CAUSE_BY_STATUS[408], outage=not streaming)
    if status is None or (status >= 500 and _NO_CONNECTION.search(text)):
        return _without_status(error, text, streaming)
    about = next((about for about, words in _ABOUT.items() if words.search(text)), None)
    is_final = (status < 500 and status not in _TRANSIENT_STATUSES) or status == 501
    is_refusal = is_final and (status in (400, 415, 422) or about in ("state", "policy"))
    if is_refusal or (status == 404 and about == "files") or _LASTING_500.search(text):
        return RequestRefused(f"The model provider refused the request (HTTP {status})", about)
    if streaming and not is_final and status not in (429, 503, 529):
        return ModelError("The model's reply broke off", retry_after=delay, outage=False)
    cause = f"{_CAUSE_BY_STATUS.get(status, 'The model provider failed')} (HTTP {status})"
    return ModelError(cause, not is_final, None if is_final else delay)


def _without_status(error: Exception, text: str, streaming: bool) -> ModelError:
    if streaming:
        return ModelError("The model's reply broke off", outage="insufficient_system" in text)
    if isinstance(error, TypeError | ValueError | LookupError):
        return ModelError("The model request could not be made", retryable=False)
    return ModelError("The model provider could not be reached")


def _too_long(text: str) -> PromptTooLong:
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    tokens, limit = _number(_PROMPT_COUNT, text), _number(_LIMIT, text)
    if tokens and limit and (room := _number(_ROOM_FOR_REPLY, text)) and room < limit:
        limit -= room
    return PromptTooLong(tokens or _number(_REQUESTED_COUNT, text), limit)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(match[match.lastindex or 0][:12]) or None if match else None


def _delay(error: Exception, text: str) -> timedelta | None:
    """How long the provider asks to be left alone."""
    headers = (
        getattr(error, "litellm_response_headers", None)
        or getattr(error, "headers", None)
        or getattr(getattr(error, "response", None), "headers", {})
    )
    try:
        delay = timedelta(seconds=_seconds(headers, text))
    except (ValueError, OverflowError):
        return None
    return delay if delay > timedelta(0) else None


def _seconds(headers: Mapping[str, str], text: str) -> float:
    if milliseconds := headers.get("retry-after-ms"):
        return float(milliseconds) / 1000
    if value := headers.get("retry-after"):
        if value.endswith("GMT"):
            return (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
        return float(value)
    if match := _DELAY_IN_WORDS.search(text):
        return _duration(match[1])
    if match := _DELAY_FIELD.search(text):
        return float(match[1])
    if match := _RESET_TIME.search(text):
        return int(match[1]) / 1000 - datetime.now(UTC).timestamp()
    spent = [k for k in ("requests", "tokens") if headers.get(f"x-ratelimit-remaining-{k}") == "0"]
    return max((_duration(headers.get(f"x-ratelimit-reset-{k}", "")) for k in spent), default=0)


def _duration(text: str) -> float:
    """Of a text such as `1m2.5s` or `20 seconds`."""
    return sum(float(n) * _SECONDS[unit.lower()] for n, unit in _DURATION.findall(text))
