"""The server's log: one line an event, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime


class LineFormatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)  # with its traceback, if it has one
        if self._as_json:
            return json.dumps({"time": time, "level": record.levelname.lower(), "message": message})
        escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
        return f"{time} {record.levelname} {escaped}"


def log_to_stderr(*, as_json: bool) -> None:
    """Libraries' warnings come out in the same form."""
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(as_json=as_json))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("embedserve").setLevel(logging.INFO)
