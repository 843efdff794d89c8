import itertools
import random
import typing

import pytest

import trio_otp as otp
from trio_otp._supervisor import policy


@pytest.mark.parametrize(
    ("reason", "restarted"),
    [
        (otp.NORMAL, ["permanent"]),
        (otp.SHUTDOWN, ["permanent"]),
        (otp.Shutdown(1), ["permanent"]),
        (otp.KILLED, ["permanent", "transient"]),
        (None, ["permanent", "transient"]),
    ],
)
def test_should_restart_depends_on_restart_type_and_reason(reason, restarted):
    restart_types = ("permanent", "transient", "temporary")
    assert [
        restart_type
        for restart_type in restart_types
        if policy.should_restart(restart_type, reason)
    ] == restarted


def test_restart_group_depends_on_strategy():
    assert policy.select_restart_group("one_for_one", "abc", "b") == ["b"]
    assert policy.select_restart_group("rest_for_one", "abc", "b") == ["b", "c"]
    assert policy.select_restart_group("one_for_all", "abc", "b") == ["a", "b", "c"]


def test_intensity_window_includes_boundary():
    intensity = policy.Intensity()
    assert [intensity.record_restart(now, 1, 5) for now in (0, 5, 10.5, 16)] == [
        True,
        False,
        True,
        True,
    ]


def test_backoff_jitter_only_shortens_delay_and_never_overflows():
    random.seed(0)
    delays, backoff = (
        policy.BackoffState(),
        otp.Backoff(initial=10, maximum=10, factor=1e9, jitter=0.5),
    )
    samples = [delays.compute_next_delay(backoff, None) for _ in range(2000)]
    assert 5 <= min(samples) < 5.1
    assert 9.9 < max(samples) <= 10


def test_backoff_grows_resets_after_uptime_and_ends_at_max_attempts():
    state = policy.BackoffState()
    backoff = otp.Backoff(initial=1, maximum=3, jitter=0, reset_after=10, max_attempts=3)
    uptimes = [0, None, 9.9, 10, 0, 0, 0]
    delays = [state.compute_next_delay(backoff, uptime) for uptime in uptimes]
    assert delays == [1, 2, 3, 1, 2, 3, None]


@pytest.mark.parametrize(
    ("has_backoff", "is_name_conflict", "is_requested_start_retried"),
    [(False, False, False), (False, True, False), (True, False, True), (True, True, False)],
)
def test_should_retry_start(has_backoff, is_name_conflict, is_requested_start_retried):
    assert {
        cause.name: policy.should_retry_start(cause, has_backoff, is_name_conflict)
        for cause in policy.StartCause
    } == {
        "FIRST": is_requested_start_retried,
        "MANUAL": is_requested_start_retried,
        "FIRST_RETRY": True,
        "RESTART": True,
    }


def collect_decisions(**fixed_inputs):
    """Return the results of `decide_exit` over all the values of the inputs that are not fixed."""
    domains = {
        "restart_limit": typing.get_args(policy.RestartLimit),
        "auto_shutdown": typing.get_args(policy.AutoShutdown),
        "role": typing.get_args(policy.Role),
        "cause": list(policy.StartCause),
        "needs_restart": [False, True],
        "is_within_limit": [False, True],
        "is_significant": [False, True],
        "other_significant_count": [0, 1],
    } | {name: [value] for name, value in fixed_inputs.items()}
    decisions = set()
    for values in itertools.product(*domains.values()):
        inputs = dict(zip(domains, values, strict=True))
        flags = {name: inputs.pop(name) for name in ("restart_limit", "auto_shutdown")}
        decisions.add(policy.decide_exit(policy.SupervisorFlags(**flags), **inputs))
    return decisions


def test_exit_within_limit_is_restarted():
    assert collect_decisions(needs_restart=True, is_within_limit=True) == {"restart"}


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"is_significant": False}, "leave"),
        ({"auto_shutdown": "never"}, "leave"),
        ({"auto_shutdown": "any_significant"}, "shut_down"),
        ({"auto_shutdown": "all_significant", "other_significant_count": 1}, "leave"),
        ({"auto_shutdown": "all_significant", "other_significant_count": 0}, "shut_down"),
    ],
)
def test_final_exit_shuts_down_only_if_significant(inputs, expected):
    assert collect_decisions(needs_restart=False, **{"is_significant": True} | inputs) == {expected}


@pytest.mark.parametrize(
    ("cause", "inputs", "expected"),
    [
        ("FIRST", {}, "fail_start"),
        ("FIRST_RETRY", {}, "fail_start"),
        ("RESTART", {"restart_limit": "shared"}, "give_up"),
        ("MANUAL", {"restart_limit": "shared"}, "give_up"),
        ("RESTART", {"role": "declared"}, "give_up"),
        ("RESTART", {"role": "task"}, "give_up"),
        ("RESTART", {"restart_limit": "per_child", "role": "added"}, "remove"),
        ("MANUAL", {"restart_limit": "per_child", "role": "keyed"}, "remove"),
    ],
)
def test_exit_beyond_limit_depends_on_cause_and_role(cause, inputs, expected):
    assert collect_decisions(
        needs_restart=True, is_within_limit=False, cause=policy.StartCause[cause], **inputs
    ) == {expected}
