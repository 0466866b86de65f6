"""Log records with their secrets masked: as text, or as JSON, one to a line."""

import logging
from datetime import UTC, datetime
from typing import Any

import orjson

from stepwire.wire.message import well_formed
from stepwire_temporal.cli.terminal import inert
from stepwire_temporal.model.redaction import redact

# Ours, and those that Temporal's own loggers add.
_CONTEXT = ("session", "run_id", "step_id", "status", "temporal_activity", "temporal_workflow")


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(redact(super().format(record)))  # errors quote what users and models wrote

    def formatException(self, exc_info: Any) -> str:
        # A provider's failure is no bug, and our frames would only bury its message.
        if getattr(exc_info[1], "type", None) == "ModelError":
            return str(exc_info[1])
        return super().formatException(exc_info)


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
