"""Delays between restarts."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from .._util.validation import check_seconds


@dataclass(frozen=True, slots=True)
class Backoff:
    """Exponential delays before restarts, so that a child recovers after an outage.

    These restarts do not count toward `max_restarts`. A failed first start is retried too.

    Attributes:
        initial: The seconds before the first restart.
        maximum: The longest delay.
        factor: Each delay is this many times the one before.
        jitter: Each delay is shortened at random by up to this fraction, so that children that
            failed together do not restart together.
        reset_after: A child that has run for this many seconds begins again at `initial`.
        max_attempts: The limit on consecutive restarts. `None` is no limit. For `start_task`
            and `map_tasks` it limits all the attempts, including the first.
    """

    initial: float = 0.1
    maximum: float = 30
    factor: float = 2
    jitter: float = 0.1
    reset_after: float = 60
    max_attempts: int | None = None

    def __post_init__(self) -> None:
        for name in ("initial", "maximum", "reset_after"):
            check_seconds(name, getattr(self, name))
        if not 0 < self.initial <= self.maximum < inf:
            raise ValueError(
                "Backoff requires 0 < initial <= maximum < inf, "
                f"not initial={self.initial} and maximum={self.maximum}"
            )
        if not self.factor >= 1:
            raise ValueError(f"factor must be 1 or more, not {self.factor!r}")
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"jitter must be between 0 and 1, not {self.jitter!r}")
        if self.max_attempts is not None and not (
            type(self.max_attempts) is int and self.max_attempts > 0
        ):
            raise ValueError(f"max_attempts must be an int > 0 or None, not {self.max_attempts!r}")
