from tests.helpers.structured_logs import log_lines

__all__ = ["log_lines"]
