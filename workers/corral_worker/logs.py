"""The log's two formats. They are the control plane's, which the worker may not import."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any


def fields(**values: Any) -> dict[str, Any]:
    """For a log call's `extra`. Values of None are left out."""
    return {"fields": {name: value for name, value in values.items() if value is not None}}


def set_up_logging(format: str, level: str) -> None:
    """Before gRPC is imported."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors also reach us as exceptions
    if format == "json" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format == "json" else _Text("%(asctime)s %(levelname)s %(message)s"))
    own = logging.getLevelNamesMapping()[level.upper()]
    # Below warnings, libraries log headers, and so keys.
    logging.basicConfig(level=max(own, logging.WARNING), handlers=[handler])
    logging.getLogger("corral_worker").setLevel(own)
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
