"""Logging setup, in text or JSON."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

FORMATS, LEVELS = ("text", "json"), ("debug", "info", "warning", "error")


def fields(**values: Any) -> dict[str, Any]:
    """For a log call's `extra`. Values of None are left out."""
    return {"fields": {name: value for name, value in values.items() if value is not None}}


def set_up_logging(package: str, format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format == "json" else _Text("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    own = logging.getLevelNamesMapping()[level.upper()]
    # Below WARNING, libraries log headers and SQL parameters, which may contain keys.
    logging.basicConfig(level=max(own, logging.WARNING), handlers=[handler])
    logging.getLogger(package).setLevel(own)
    logging.captureWarnings(format == "json")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([super().formatMessage(record), *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
