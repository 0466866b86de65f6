"""Elicitation: the questions that a server asks a user during one call, across suspensions."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from mcp import types
from pydantic import ValidationError

from stepwire.errors import ToolError
from stepwire_temporal.agent.tools import ToolContext
from stepwire_temporal.mcp.schemas import problems_with
from stepwire_temporal.runs.activity import worker_runtime

QUESTIONS_RECORD = "mcp"

Question = dict[str, Any]
"""What viewers get: a `message`, and the `schema` of a form or the `url` of a page."""


@dataclass
class _Record:
    """What outlasts a suspension. It is in the ledger, since the server's state is private."""

    asked: list[Question] = field(default_factory=list)
    answers: list[dict[str, Any]] = field(default_factory=list)
    """The protocol's form of the answer to each of `asked`. The last may have none yet."""
    answers_read: int = 0
    """How many of the call's answers have been taken in, so that a retry takes none twice."""
    requests: dict[str, Question] = field(default_factory=dict)
    """The questions of a newer server's current round, by its key for each."""
    request_state: str | None = None
    settled: int = 0
    """How many of `answers` went to earlier rounds."""


class Questions:
    """Gives a server the answers that it has had, in order, and notes the first that it lacks."""

    def __init__(self, record: _Record, mask: Callable[[Any], Any]) -> None:
        self.unanswered: Question | None = None
        self._record = record
        self._mask = mask
        self._next = record.settled

    @classmethod
    async def load(cls, context: ToolContext, mask: Callable[[Any], Any]) -> Self:
        """The call's questions so far, with the answer that it has just waited for."""
        saved = context.answered and await worker_runtime().ledger.records.get(*_address(context))
        questions = cls(record := _Record(**saved.value) if saved else _Record(), mask)
        if saved and len(context.answers) > record.answers_read:
            try:
                record.answers.append(_read_answer(record.asked[-1], context.answer))
            except ValueError as problem:
                questions.unanswered = record.asked[-1] | {"error": str(problem)}
        record.answers_read = len(context.answers)
        return questions

    async def save(self, context: ToolContext) -> None:
        await worker_runtime().ledger.records.put(*_address(context), asdict(self._record))

    @property
    def request_state(self) -> str | None:
        return self._record.request_state

    def ask(self, result: types.InputRequiredResult) -> None:
        """Begin a newer server's next round."""
        requests = {}
        for key, request in (result.input_requests or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise ToolError(f"The tool needs {request.method}, which stepwire does not offer.")
            requests[key] = self._question(request.params)
        self._record.requests, self._record.request_state = requests, result.request_state
        self._record.settled = self._next

    def responses(self) -> dict[str, Any] | None:
        """The answers for the current round. They are whole unless a question is `unanswered`."""
        requests = self._record.requests
        return {key: self._answer(question) for key, question in requests.items()} or None

    def start_over(self) -> None:
        """Forget the server's state. Its questions get the same answers if they are the same."""
        self._record.requests, self._record.request_state = {}, None
        self._record.settled = self._next = 0

    def answer_or_cancel(self, request: types.ElicitRequestParams) -> types.ElicitResult:
        """Answer an older server at once, since it cannot wait as long as a person may take."""
        return self._answer(self._question(request)) or types.ElicitResult(action="cancel")

    def _question(self, request: types.ElicitRequestParams) -> Question:
        if isinstance(request, types.ElicitRequestURLParams):
            if not request.url.lower().startswith(("https://", "http://")):
                raise ToolError("The tool asked for a visit to an address that is no web page.")
            return dict(self._mask({"message": request.message, "url": request.url}))
        return dict(self._mask({"message": request.message, "schema": request.requested_schema}))

    def _answer(self, question: Question) -> types.ElicitResult | None:
        record, index = self._record, self._next
        if self.unanswered:
            return None
        if index < len(record.answers) and record.asked[index] == question:
            self._next += 1
            return types.ElicitResult(**record.answers[index])
        record.asked[index:], record.answers[index:] = [question], []
        self.unanswered = question
        return None


def _address(context: ToolContext) -> tuple[str, str, str]:
    return context.session, QUESTIONS_RECORD, context.idempotency_key


def _read_answer(question: Question, answer: Any) -> dict[str, Any]:
    """None and False decline. A form takes its values, and a page takes anything else."""
    if answer is None or answer is False:
        return {"action": "decline"}
    if "url" in question:
        return {"action": "accept"}
    if problems := problems_with(answer, question["schema"]):
        raise ValueError("; ".join(each.message[-300:] for each in problems[:10]))
    try:
        return types.ElicitResult(action="accept", content=answer).model_dump(exclude_none=True)
    except ValidationError:
        raise ValueError("The answer must be an object of plain values.") from None
