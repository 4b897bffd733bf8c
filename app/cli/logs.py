"""The server's log on stderr: a line for each event, and none for a push or a pull."""

import logging
from datetime import UTC, datetime

import orjson

from ..settings import Logging


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Escaped, so that nothing that a caller sent can pass for a line of its own.
        message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in record.message.strip())
        return f"{_time(record)} {record.levelname} {message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(line).decode()


def configure(settings: Logging) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    handler.setLevel(settings.log_level.upper())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("paramserver").setLevel(logging.INFO)
    logging.captureWarnings(True)
