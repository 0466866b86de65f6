"""Log records with their secrets masked: as text, or as JSON, one to a line."""

import logging
from datetime import UTC, datetime

import orjson

from stepwire.redaction import redact
from stepwire.wire.message import well_formed
from stepwire_temporal.cli.terminal import inert

# Ours, and those that Temporal's own loggers add.
_CONTEXT = (
    *("session", "run_id", "step_id", "status", "reference"),
    *("temporal_activity", "temporal_workflow"),
)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(redact(super().format(record)))  # errors quote what users and models wrote


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": well_formed(redact(record.getMessage())),
        }
        line |= {name: getattr(record, name) for name in _CONTEXT if hasattr(record, name)}
        if record.exc_info:
            line["exception"] = well_formed(redact(self.formatException(record.exc_info)))
        return orjson.dumps(line, default=str).decode()
