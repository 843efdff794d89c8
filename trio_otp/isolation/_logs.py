"""Passing the child's log records to the parent's handlers."""

from __future__ import annotations

import logging
from typing import Any

from .._remote.outbox import Outbox
from ._codec import PickleCodec
from ._connection import send_control
from ._senders import message_number_var


def _get_loggers() -> dict[str, logging.Logger]:
    loggers = list(logging.root.manager.loggerDict.items())
    return {"": logging.root} | {
        name: logger for name, logger in loggers if isinstance(logger, logging.Logger)
    }


def get_log_levels() -> dict[str, int]:
    return {
        name: logger.level for name, logger in _get_loggers().items() if logger.level or not name
    }


class _ForwardingHandler(logging.Handler):
    def __init__(self, outbox: Outbox) -> None:
        super().__init__()
        self._outbox = outbox
        self._codec = PickleCodec()

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "otp_event", "CallbackFailed") != "CallbackFailed":
            return  # It describes an event, which the parent logs itself.
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info and not record.exc_text:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            send_control(
                self._outbox,
                "on_log_record",
                self._codec.pack_lenient(fields),
                message_number_var.get(),
            )
        except Exception:
            self.handleError(record)


def forward_logs(outbox: Outbox, levels: dict[str, int]) -> None:
    """Replace the handlers that imports have installed. The parent has them too."""
    for logger in _get_loggers().values():
        logger.handlers.clear()
        logger.propagate = True
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(_ForwardingHandler(outbox))


def handle_record(fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)
