"""Converts between scenario JSON, which FORMAT.md describes, and trio_otp's values."""

import math

import trio

import trio_otp as otp

CONSTANTS = {"normal": otp.NORMAL, "shutdown": otp.SHUTDOWN, "killed": otp.KILLED}


def to_seconds(milliseconds):
    if milliseconds == "infinity":
        return math.inf
    return milliseconds if isinstance(milliseconds, str) else milliseconds / 1000


def decode_reason(term):
    if isinstance(term, list):
        return otp.Shutdown(term[1])
    return CONSTANTS.get(term, term)


class CodeChangeError(Exception):
    """Raised by `code_change` where Elixir's returns an error."""


def encode(value, get_process_id):
    def encode_nested(inner):
        return encode(inner, get_process_id)

    match value:
        case otp.Pid():
            return get_process_id(value)
        case otp.NORMAL | otp.SHUTDOWN | otp.KILLED | otp.NOPROC:
            return value.name.lower()
        case otp.Shutdown(detail):
            return ["shutdown", detail]
        case otp.StartFailed():
            return ["shutdown", ["failed_to_start_child", value.id, encode_nested(value.reason)]]
        case otp.AlreadyStarted():
            return ["already_started", encode_nested(value.pid)]
        case otp.BadReturn():
            return "bad_return"
        case trio.TooSlowError():
            return "timeout"
        case NotImplementedError():
            return ["error", "no_callback"]
        case CodeChangeError():
            return value.args[0]
        case RuntimeError():
            return ["error", str(value)]
        case BaseException():
            return f"unexpected {value!r}"
        case list():
            return [encode_nested(item) for item in value]
    return value
