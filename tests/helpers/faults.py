"""Faults in the user code that the library calls during a state transition."""

import contextlib
import logging
from unittest import mock

LOGGING_FAULTS = ("logger_filter", "handler_filter", "handler", "record_factory")


class UnprintableValue:
    def __repr__(self):
        raise ValueError("no repr")

    __str__ = __repr__


class UnprintableError(UnprintableValue, Exception):
    pass


class FailingCallback:
    """Raises `LookupError` whenever it is called, and counts the calls."""

    call_count = 0

    def __call__(self, *args, **kwargs):
        self.call_count += 1
        raise LookupError("injected fault")


@contextlib.contextmanager
def install_log_handler(handler):
    """Make `handler` the only destination of the library's records, at every level."""
    logger = logging.getLogger("trio_otp")
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    try:
        with mock.patch.multiple(logger, handlers=[handler], propagate=False):
            yield
    finally:
        logger.setLevel(previous_level)


@contextlib.contextmanager
def break_logging(fault):
    """Make the part of `logging` named by `fault` raise. Yields the `FailingCallback`."""
    callback, handler = FailingCallback(), logging.Handler()
    with contextlib.ExitStack() as stack:
        stack.enter_context(install_log_handler(handler))
        match fault:
            case "logger_filter":
                logger = logging.getLogger("trio_otp")
                stack.enter_context(mock.patch.object(logger, "filters", [callback]))
            case "handler_filter":
                handler.addFilter(callback)
            case "handler":
                handler.emit = callback
            case "record_factory":
                stack.callback(logging.setLogRecordFactory, logging.getLogRecordFactory())
                logging.setLogRecordFactory(callback)
            case _:
                raise ValueError(f"fault must be one of {LOGGING_FAULTS}, not {fault!r}")
        yield callback
