"""OpenTelemetry spans and metrics. It requires the extra `otel`."""

import importlib.util

if not importlib.util.find_spec("opentelemetry"):
    raise ModuleNotFoundError("trio_otp.otel needs opentelemetry-api: pip install 'trio-otp[otel]'")

from ._instrument import instrument

__all__ = ["instrument"]
