"""Write scenarios as JSON lines for record.exs. tests/conformance/FORMAT.md describes them.

python -m tests.tools.generate_scenarios --family supervisor --directed --count 100 > in.jsonl
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

JsonObject = dict[str, Any]
Action = list[Any]
Step = Action | JsonObject | int

# Steps last 1000 ms. Each kind of duration has its own remainder modulo 1000,
# so deadlines seldom coincide; record.exs drops the scenarios in which they do.
SLEEP_DURATIONS = (300, 300, 1300, 2300)
TIMEOUTS = (150, 1150, 2150)
IDLE_TIMEOUTS = (450, 1450, 2450)
FOREVER = 3_600_000

STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")
RESTARTS = ("permanent", "transient", "temporary")
REASONS: dict[str, Any] = {
    "normal": "normal",
    "shutdown": "shutdown",
    "shutdown_tuple": ["shutdown", "x"],
    "abnormal": "oops",
}
RAISE = ["raise", "boom"]
FAILURES = (RAISE, ["stop", "oops"], ["exit", "oops"], ["bad"])


# Building blocks


def make_script(*do: Action, ret: Action | None = None, tag: int | None = None) -> JsonObject:
    parts = {"tag": tag, "do": list(do) or None, "ret": ret}
    return {key: value for key, value in parts.items() if value is not None}


def make_message(tag: int, *do: Action, ret: Action | None = None) -> JsonObject:
    return make_script(*do, ret=ret, tag=tag)


def make_server(label: str, **keys: Any) -> JsonObject:
    return {"id": label, **keys}


def make_trapping_server(label: str, terminate_ms: int = 0, **keys: Any) -> JsonObject:
    """A server that traps exits and spends `terminate_ms` ms in terminate."""
    if terminate_ms:
        keys["terminate"] = make_script(["sleep", terminate_ms])
    return make_server(label, trap=True, **keys)


def make_supervisor(
    label: str, *children: JsonObject, strategy: str = "one_for_one", **keys: Any
) -> JsonObject:
    return {
        "id": label,
        "kind": "supervisor",
        "strategy": strategy,
        "children": list(children),
        **keys,
    }


def make_dynamic_supervisor(label: str, **keys: Any) -> JsonObject:
    return {"id": label, "kind": "dynamic", **keys}


def make_init_scripts(*return_values: Action | None) -> list[JsonObject]:
    return [make_script(ret=ret) for ret in return_values]


def run_in_server(label: str, *do: Action) -> Action:
    """Return a cast that makes server `label` run the actions."""
    return ["cast", label, make_message(0, *do)]


def make_stop_cast(label: str, reason: Any = "oops") -> Action:
    """Return a cast that makes server `label` stop with `reason`."""
    return ["cast", label, make_message(0, ret=["stop", reason])]


def make_timed_step(action: Action, wait: int) -> JsonObject:
    return {"do": action, "wait": wait}


def make_scenario(
    family: str, name: str, nodes: Sequence[JsonObject], steps: Sequence[Step], **keys: Any
) -> JsonObject:
    """Assemble a scenario. An integer among the steps is a pause."""

    def expand_step(step: Step) -> JsonObject:
        if isinstance(step, int):
            return {"wait": step}
        return {"do": step} if isinstance(step, list) else step

    return {
        "id": f"{family}/{name}",
        "family": family,
        **keys,
        "setup": [["start_link" if "kind" in node else "start", node] for node in nodes],
        "steps": [expand_step(step) for step in steps],
    }


def make_case_factory(family: str) -> Callable[..., JsonObject]:
    def make_case(
        name: str, about: str, nodes: Sequence[JsonObject], *steps: Step, **keys: Any
    ) -> JsonObject:
        return make_scenario(family, name, nodes, steps, about=about, **keys)

    return make_case


# Directed scenarios


def generate_supervisor_cases() -> Iterator[JsonObject]:
    case = make_case_factory("supervisor")
    a, b, c = make_trapping_server("a"), make_trapping_server("b"), make_trapping_server("c")
    stop: Action = ["stop", "s", "normal"]

    yield case(
        "start_and_stop_order",
        "Children start left to right and stop right to left.",
        [
            make_supervisor(
                "s", a, make_server("b"), make_supervisor("t", c, make_trapping_server("d"))
            )
        ],
        stop,
    )
    yield case(
        "start_is_sequential",
        "A child starts only once the previous init has returned.",
        [],
        [
            "start_link",
            make_supervisor("s", make_server("a", init=[make_script(["sleep", 1300])]), b),
        ],
        1000,
    )
    yield case(
        "stop_is_sequential",
        "A child is told to stop only once the later one is gone.",
        [make_supervisor("s", make_trapping_server("a", 1300), make_trapping_server("b", 1300))],
        stop,
        1000,
        1000,
    )
    yield case(
        "stop_reason",
        "Children get shutdown whatever reason stops the supervisor.",
        [make_supervisor("s", a, make_server("b"))],
        ["stop", "s", "oops"],
        ["which_children", "s"],
    )
    yield case(
        "stop_timeout",
        "A stop that times out does not halt the shutdown.",
        [make_supervisor("s", make_trapping_server("a", 1300))],
        ["stop", "s", "normal", 150],
        1000,
    )
    yield case(
        "restart_resets_state",
        "A restarted child has fresh state and takes its name again.",
        [make_supervisor("s", make_server("a", name="@n"))],
        ["call", "@n", make_message(1)],
        ["call", "@n", make_message(2, ret=RAISE)],
        ["call", "@n", make_message(3)],
    )
    yield case(
        "named",
        "A supervisor's name is exclusive and is freed when it stops.",
        [make_supervisor("s", a, name="@n")],
        ["start_link", make_supervisor("t", b, name="@n")],
        ["stop", "@n", "normal"],
        ["start_link", make_supervisor("t", b, name="@n")],
    )

    for restart in RESTARTS:
        children = [make_server(label, restart=restart) for label in "abcde"]
        yield case(
            f"restart_{restart}",
            f"Which exit reasons bring a {restart} child back.",
            [make_supervisor("s", *children, max_restarts=9)],
            *(make_stop_cast(label, reason) for label, reason in zip("abcd", REASONS.values())),
            ["exit", "e", "kill"],
        )

    for strategy in STRATEGIES:
        flags: JsonObject = {"strategy": strategy, "max_seconds": 3600}
        yield case(
            f"{strategy}_crash",
            "Which siblings a crash takes along, and in what order.",
            [make_supervisor("s", a, b, c, make_server("d"), **flags)],
            make_stop_cast("b"),
            make_stop_cast("a"),
            make_stop_cast("d"),
        )
        yield case(
            f"{strategy}_no_restart",
            "An exit that needs no restart leaves siblings alone.",
            [
                make_supervisor(
                    "s",
                    a,
                    make_server("b", restart="transient"),
                    make_server("t", restart="temporary"),
                    c,
                    **flags,
                )
            ],
            make_stop_cast("b", "normal"),
            make_stop_cast("t"),
        )
        yield case(
            f"{strategy}_idle_siblings",
            "What a restart does to temporary and to stopped siblings.",
            [
                make_supervisor(
                    "s",
                    a,
                    make_trapping_server("t", restart="temporary"),
                    make_server("b", restart="transient"),
                    c,
                    make_server("i", init=make_init_scripts(["ignore"], None)),
                    **flags,
                )
            ],
            make_stop_cast("b", "normal"),
            ["terminate_child", "s", "c"],
            make_stop_cast("a"),
        )
        yield case(
            f"{strategy}_retry",
            "A failed restart is retried and each try counts.",
            [
                make_supervisor(
                    "s",
                    a,
                    make_server("b", init=make_init_scripts(None, RAISE, RAISE, None)),
                    c,
                    **flags,
                )
            ],
            make_stop_cast("b"),
            make_stop_cast("c"),
        )
    for strategy in STRATEGIES[1:]:
        yield case(
            f"{strategy}_sibling_fails",
            "Where the retry resumes when a sibling fails to restart.",
            [
                make_supervisor(
                    "s",
                    a,
                    b,
                    make_server("c", init=make_init_scripts(None, RAISE, None)),
                    make_server("d"),
                    strategy=strategy,
                )
            ],
            make_stop_cast("b"),
        )
    yield case(
        "death_during_restart",
        "A sibling that dies during a group restart costs no extra restart.",
        [
            make_supervisor(
                "s", a, b, make_trapping_server("c", 1300), strategy="one_for_all", max_restarts=1
            )
        ],
        make_stop_cast("a"),
        ["exit", "b", "kill"],
        1000,
    )
    slow_failure = [{}, make_script(["sleep", 3300], ret=RAISE), {}]
    yield case(
        "restarting_status",
        "Between two tries a child is reported as restarting.",
        [make_supervisor("s", make_server("a", init=slow_failure))],
        make_stop_cast("a"),
        ["which_children", "s"],
        ["restart_child", "s", "a"],
        ["delete_child", "s", "a"],
        1000,
    )
    yield case(
        "terminate_cancels_retry",
        "terminate_child between two tries ends the retrying.",
        [make_supervisor("s", make_server("a", init=slow_failure))],
        make_stop_cast("a"),
        ["terminate_child", "s", "a"],
        2000,
    )
    yield case(
        "ignore_on_restart",
        "A child that ignores its restart stays stopped.",
        [make_supervisor("s", make_server("a", init=make_init_scripts(None, ["ignore"], None)))],
        make_stop_cast("a"),
        ["restart_child", "s", "a"],
    )

    yield case(
        "default_intensity",
        "By default the fourth restart within five seconds is fatal.",
        [make_supervisor("s", a, b)],
        *[make_stop_cast("a")] * 4,
    )
    yield case(
        "default_window",
        "By default restarts are forgotten after five seconds.",
        [make_supervisor("s", a)],
        make_stop_cast("a"),
        make_stop_cast("a"),
        make_timed_step(make_stop_cast("a"), 6500),
        make_stop_cast("a"),
        make_stop_cast("a"),
    )
    yield case(
        "zero_intensity",
        "With max_restarts 0 the first restart is fatal.",
        [make_supervisor("s", a, b, c, max_restarts=0)],
        make_stop_cast("b"),
    )
    yield case(
        "intensity_is_shared",
        "All children draw on one restart budget.",
        [make_supervisor("s", a, b, c, max_restarts=2)],
        make_stop_cast("a"),
        make_stop_cast("b"),
        make_stop_cast("c"),
    )
    yield case(
        "window_slides",
        "Restarts leave the window one at a time.",
        [make_supervisor("s", a, max_restarts=2, max_seconds=2)],
        *[make_timed_step(make_stop_cast("a"), 1700)] * 3,
        make_timed_step(make_stop_cast("a"), 200),
        make_stop_cast("a"),
    )
    yield case(
        "manual_restart_is_free",
        "restart_child does not count toward intensity.",
        [make_supervisor("s", a, max_restarts=0)],
        ["terminate_child", "s", "a"],
        ["restart_child", "s", "a"],
    )
    for restart in RESTARTS:
        yield case(
            f"escalate_{restart}",
            "A supervisor that gives up exits with shutdown.",
            [
                make_supervisor(
                    "s",
                    a,
                    make_supervisor("t", b, c, max_restarts=0, restart=restart),
                    max_restarts=1,
                )
            ],
            make_stop_cast("b"),
            make_stop_cast("b"),
        )
    yield case(
        "subtree_forgets",
        "A restarted supervisor has its original children again.",
        [make_supervisor("s", make_supervisor("t", a, b, max_restarts=0))],
        ["terminate_child", "t", "a"],
        ["delete_child", "t", "a"],
        ["start_child", "t", c],
        make_stop_cast("b"),
    )

    yield case(
        "shutdown_brutal_kill",
        "brutal_kill skips terminate.",
        [
            make_supervisor(
                "s",
                make_trapping_server("a", shutdown="brutal_kill"),
                make_server("b", shutdown="brutal_kill"),
            )
        ],
        stop,
    )
    yield case(
        "shutdown_timeout",
        "A child is killed only if terminate outlasts its allowance.",
        [
            make_supervisor(
                "s",
                make_server("a", shutdown=0),
                make_trapping_server("b", 300, shutdown=1150),
                make_trapping_server("c", 2300, shutdown=1150),
            )
        ],
        stop,
        1000,
    )
    yield case(
        "shutdown_default",
        "A worker gets 5000 ms by default and a supervisor has no limit.",
        [
            make_supervisor(
                "s",
                make_supervisor(
                    "t", make_trapping_server("a", 1300), make_trapping_server("b", FOREVER)
                ),
            )
        ],
        make_timed_step(stop, 4500),
        1000,
        1500,
    )
    yield case(
        "shutdown_infinity",
        "infinity outlasts the default allowance.",
        [make_supervisor("s", make_trapping_server("a", 6300, shutdown="infinity"))],
        make_timed_step(stop, 5500),
        1500,
    )
    yield case(
        "shutdown_busy_child",
        "A busy child dies at once unless it traps, and then drains its mailbox.",
        [make_supervisor("s", make_server("a"), b)],
        run_in_server("a", ["sleep", FOREVER]),
        run_in_server("b", ["sleep", 2300]),
        ["cast", "b", make_message(1)],
        stop,
    )
    yield case(
        "shutdown_terminate_raises",
        "A failing terminate does not disturb the shutdown.",
        [make_supervisor("s", a, make_trapping_server("b", terminate=make_script(ret=RAISE)))],
        stop,
    )
    yield case(
        "shutdown_suspended_child",
        "A suspended child still obeys its supervisor.",
        [make_supervisor("s", a)],
        ["suspend", "a"],
        ["cast", "a", make_message(1)],
        stop,
    )
    yield case(
        "killed",
        "The children of a killed supervisor die with reason killed.",
        [
            make_supervisor(
                "s",
                make_supervisor("t", make_server("a"), make_server("b"), shutdown="brutal_kill"),
            )
        ],
        ["exit", "t", "kill"],
        stop,
    )
    yield case(
        "stranger_signal",
        "A supervisor ignores exit signals from strangers.",
        [make_supervisor("s", a)],
        ["exit", "s", "oops"],
        ["exit", "s", "shutdown"],
        ["send", "s", make_message(1)],
    )
    yield case(
        "parent_exits",
        "A supervisor follows its parent, even on a normal exit.",
        [make_server("p")],
        run_in_server("p", ["start_link", make_supervisor("s", a, b)]),
        make_stop_cast("p", "normal"),
    )
    yield case(
        "parent_follows",
        "A supervisor that gives up takes its linked parent along.",
        [make_server("p")],
        run_in_server("p", ["start_link", make_supervisor("s", a, max_restarts=0)]),
        make_stop_cast("a"),
    )

    yield case(
        "first_start_fails",
        "A failed first start stops the earlier children and is not retried.",
        [],
        *(
            [
                "start_link",
                make_supervisor(
                    "s",
                    a,
                    make_server("b"),
                    make_server("x", init=make_init_scripts(ret), restart=restart),
                    c,
                ),
            ]
            for ret, restart in zip((RAISE, ["stop", "normal"], ["bad"]), RESTARTS)
        ),
    )
    yield case(
        "first_start_fails_nested",
        "The failure is wrapped once per level.",
        [
            make_supervisor(
                "s",
                a,
                make_supervisor("t", b, make_server("x", init=make_init_scripts(["stop", "oops"]))),
                c,
            )
        ],
    )
    yield case(
        "first_start_ignored",
        "An ignoring child keeps its spec unless it is temporary.",
        [
            make_supervisor(
                "s",
                make_server("a", init=make_init_scripts(["ignore"], None)),
                make_server("b", init=make_init_scripts(["ignore"]), restart="temporary"),
                c,
            )
        ],
        ["restart_child", "s", "a"],
        ["restart_child", "s", "b"],
    )

    for mode in ("any_significant", "all_significant"):
        children = [
            a,
            make_server("b", restart="transient", significant=True),
            make_server("c", restart="temporary", significant=True),
            make_server("d", restart="temporary"),
        ]
        tree = [make_supervisor("s", *children, auto_shutdown=mode)]
        yield case(
            f"{mode}_exits",
            "Which exits trigger an automatic shutdown.",
            tree,
            make_stop_cast("d"),
            make_stop_cast("b"),
            make_stop_cast("b", "normal"),
            make_stop_cast("c"),
        )
        yield case(
            f"{mode}_terminate_child",
            "terminate_child never triggers it.",
            tree,
            ["terminate_child", "s", "b"],
            ["terminate_child", "s", "c"],
            ["restart_child", "s", "b"],
            make_stop_cast("b", ["shutdown", "x"]),
        )
    significant_child = make_server("b", restart="temporary", significant=True)
    yield case(
        "significant_sibling",
        "A significant child stopped by a group restart does not trigger it.",
        [
            make_supervisor(
                "s", a, significant_child, strategy="one_for_all", auto_shutdown="any_significant"
            )
        ],
        make_stop_cast("a"),
    )
    yield case(
        "auto_shutdown_nested",
        "A permanent supervisor returns after an automatic shutdown.",
        [
            make_supervisor(
                "s", make_supervisor("t", a, significant_child, auto_shutdown="any_significant")
            )
        ],
        make_stop_cast("b"),
    )

    yield case(
        "start_child",
        "Every result of start_child.",
        [make_supervisor("s", a)],
        ["start_child", "s", b],
        ["start_child", "s", b],
        ["terminate_child", "s", "b"],
        ["start_child", "s", b],
        ["start_child", "s", make_server("x", init=make_init_scripts(RAISE))],
        ["start_child", "s", make_server("i", init=make_init_scripts(["ignore"]))],
        [
            "start_child",
            "s",
            make_server("j", init=make_init_scripts(["ignore"]), restart="temporary"),
        ],
        ["start_child", "s", make_server("m", name="@n")],
        ["start_child", "s", make_server("n", name="@n")],
        stop,
    )
    yield case(
        "manage_child",
        "Every result of terminate_child, restart_child and delete_child.",
        [
            make_supervisor(
                "s",
                make_trapping_server(
                    "a", init=make_init_scripts(None, ["stop", "oops"], ["ignore"], None)
                ),
                make_server("t", restart="temporary"),
            )
        ],
        *(
            [f"{operation}_child", "s", label]
            for operation, label in (
                ("restart", "a"),
                ("delete", "a"),
                ("terminate", "a"),
                ("terminate", "a"),
                ("restart", "a"),
                ("restart", "a"),
                ("restart", "a"),
                ("terminate", "t"),
                ("restart", "t"),
                ("terminate", "a"),
                ("delete", "a"),
                ("delete", "a"),
                ("terminate", "a"),
            )
        ),
    )
    invalid_children = [
        make_server("x", restart="sometimes"),
        make_server("x", shutdown="soon"),
        make_server("x", restart="transient", significant=True),
    ]
    yield case(
        "invalid_children",
        "Specs are checked before any child starts.",
        [make_supervisor("t")],
        ["start_link", make_supervisor("s", a, b, a)],
        *(["start_link", make_supervisor("s", a, invalid)] for invalid in invalid_children),
        [
            "start_link",
            make_supervisor(
                "s", make_server("x", significant=True), auto_shutdown="any_significant"
            ),
        ],
        *(["start_child", "t", invalid] for invalid in invalid_children),
    )
    invalid_options: list[JsonObject] = [
        {"strategy": "any"},
        {"max_restarts": -1},
        {"max_seconds": 0},
        {"auto_shutdown": "yes"},
    ]
    yield case(
        "invalid_options",
        "Bad options are refused.",
        [],
        *(["start_link", make_supervisor("s", a, **invalid)] for invalid in invalid_options),
    )
    yield case(
        "strategy_required",
        "There is no default strategy.",
        [{"id": "s", "kind": "supervisor", "children": [a]}],
    )

    def make_start_actions(*nodes: JsonObject) -> list[Action]:
        return [["start_child", "s", node] for node in nodes]

    yield case(
        "dynamic_max_children",
        "Only running children count toward max_children.",
        [make_dynamic_supervisor("s", max_children=2)],
        *make_start_actions(
            make_server("i", init=make_init_scripts(["ignore"])),
            make_server("x", init=make_init_scripts(RAISE)),
            a,
            b,
            c,
        ),
        ["terminate_child", "s", "a"],
        ["terminate_child", "s", "a"],
        *make_start_actions(c),
        make_stop_cast("c"),
    )
    yield case(
        "dynamic_forgets",
        "A dynamic supervisor keeps no stopped child.",
        [make_dynamic_supervisor("s")],
        *make_start_actions(
            make_server("a", restart="transient"),
            make_server("b", init=make_init_scripts(None, ["ignore"])),
        ),
        make_stop_cast("a", "normal"),
        make_stop_cast("b"),
    )
    yield case(
        "dynamic_same_id",
        "Ids need not differ under a dynamic supervisor.",
        [make_dynamic_supervisor("s")],
        *make_start_actions(a, a),
        ["terminate_child", "s", "a"],
    )
    yield case(
        "dynamic_concurrent_stop",
        "A dynamic supervisor stops all its children at once.",
        [make_dynamic_supervisor("s")],
        *make_start_actions(
            make_trapping_server("a", 1300),
            make_trapping_server("b", 1300),
            make_trapping_server("c", 2300, shutdown=1150),
        ),
        stop,
        1000,
    )
    yield case(
        "dynamic_gives_up",
        "Failed restarts exhaust it, and it comes back empty.",
        [make_supervisor("r", make_dynamic_supervisor("s", max_restarts=2))],
        *make_start_actions(a, make_server("b", init=make_init_scripts(None, RAISE))),
        make_stop_cast("b"),
    )


def generate_gen_server_cases() -> Iterator[JsonObject]:
    case = make_case_factory("gen_server")
    a, b = make_server("a"), make_server("b")
    state: Action = ["get_state", "a"]

    def call(
        tag: int, *do: Action, ret: Action | None = None, limit: int | str = "infinity"
    ) -> Action:
        return ["call", "a", make_message(tag, *do, ret=ret), limit]

    def cast(tag: int, *do: Action, ret: Action | None = None) -> Action:
        return ["cast", "a", make_message(tag, *do, ret=ret)]

    def make_start_action(
        label: str, *do: Action, ret: Action | None = None, **keys: Any
    ) -> Action:
        return ["start", make_server(label, init=[make_script(*do, ret=ret)], **keys)]

    yield case(
        "mailbox_order",
        "Calls, casts and plain messages share one queue.",
        [a],
        cast(1, ["sleep", 3300]),
        ["send", "a", make_message(2)],
        call(3),
        cast(4),
        state,
    )
    yield case(
        "init_blocks",
        "start waits for init; the name is taken meanwhile.",
        [],
        make_start_action("a", ["sleep", 2300], name="@n"),
        ["call", "@n", make_message(1)],
        make_start_action("b", name="@n"),
    )
    yield case(
        "start_timeout",
        "A slow init is killed and its name freed.",
        [],
        make_start_action("a", ["sleep", 2300], timeout=1150, name="@n", trap=True),
        1000,
        make_start_action("b", ["sleep", 300], timeout=1150, name="@n"),
    )
    yield case(
        "init_killed",
        "start reports a server killed during init.",
        [],
        make_start_action("a", ["sleep", 2300]),
        ["exit", "a", "kill"],
    )
    init_failures = (["ignore"], ["stop", "normal"], *FAILURES)
    yield case(
        "init_refuses",
        "No failed init runs terminate or keeps its name.",
        [],
        *(make_start_action("a", ret=ret, name="@n", trap=True) for ret in init_failures),
        ["whereis", "@n"],
    )
    for trap in (False, True):
        yield case(
            f"init_refuses_linked_{'trapping' if trap else 'plain'}",
            "What a failed start_link does to its caller.",
            [make_server("p", trap=trap)],
            run_in_server(
                "p",
                ["start_link", make_server("a", timeout=150, init=[make_script(["sleep", 1300])])],
            ),
            *(
                run_in_server("p", ["start_link", make_server("b", init=make_init_scripts(ret))])
                for ret in init_failures[:3]
            ),
        )

    next_actions: dict[str, Action] = {
        "timeout": ["timeout", 1450],
        "hibernate": ["hibernate"],
        "continue": ["continue", make_message(9)],
    }
    for name, then in next_actions.items():
        yield case(
            f"init_{name}",
            f"init can ask for {name}.",
            [],
            make_start_action("a", ret=["ok", then]),
            1000,
            call(1),
        )
        yield case(
            f"callbacks_{name}",
            f"Every callback can ask for {name}.",
            [a],
            *(
                make_timed_step(action, 2000)
                for action in (
                    call(1, ret=["reply", then]),
                    call(2, ret=["noreply", then]),
                    cast(3, ret=["noreply", then]),
                    ["send", "a", make_message(4, ret=["noreply", then])],
                    cast(5, ret=["noreply", ["continue", make_message(6, ret=["noreply", then])]]),
                )
            ),
            ["reply", 2, "late"],
        )
    yield case(
        "continue_jumps_queue",
        "A continuation runs before queued messages and after the reply.",
        [a],
        call(
            1,
            ["send", "self", make_message(2)],
            ret=["reply", ["continue", make_message(3, ["sleep", 1300])]],
        ),
        1000,
    )
    yield case(
        "timeout_cancelled",
        "Any message cancels the idle timeout for good.",
        [a],
        cast(1, ret=["noreply", ["timeout", 1450]]),
        cast(2),
        3000,
    )
    yield case(
        "timeout_zero",
        "A zero timeout yields to a queued message.",
        [a],
        cast(1, ret=["noreply", ["timeout", 0]]),
        cast(2, ["send", "self", make_message(3)], ret=["noreply", ["timeout", 0]]),
    )
    yield case(
        "timeout_after_sys",
        "A system message starts the idle timeout afresh.",
        [a],
        cast(1, ret=["noreply", ["timeout", 1450]]),
        state,
        1000,
        1000,
    )
    yield case(
        "timeout_while_suspended",
        "The idle timeout starts afresh on resume.",
        [a],
        cast(1, ret=["noreply", ["timeout", 1450]]),
        make_timed_step(["suspend", "a"], 2000),
        ["resume", "a"],
        1000,
    )
    yield case(
        "periodic",
        "A server can schedule its own work.",
        [],
        make_start_action(
            "a",
            [
                "send_after",
                "self",
                make_message(1, ["send_after", "self", make_message(2), 1300]),
                1300,
            ],
        ),
        1000,
        1000,
    )

    yield case(
        "reply_early",
        "reply releases the caller before the callback ends; a second answer is lost.",
        [a],
        call(1, ["reply", 1, "early"], ["sleep", 1300]),
        1000,
    )
    yield case(
        "reply_later",
        "Deferred replies may come in any order and from any process.",
        [a, b],
        call(1, ret=["noreply"]),
        call(2, ret=["noreply"]),
        run_in_server("b", ["reply", 2, "from_b"]),
        cast(3, ["reply", 1, "from_a"]),
    )
    yield case(
        "call_default_timeout",
        "A call waits 5000 ms by default.",
        [a],
        make_timed_step(["call", "a", make_message(1, ret=["noreply"])], 4500),
        1000,
    )
    yield case(
        "call_infinity",
        "A call may wait without limit.",
        [a],
        make_timed_step(call(1, ["sleep", 6300]), 5500),
        1500,
    )
    yield case(
        "call_late_reply",
        "A reply that misses the timeout never reaches the caller.",
        [a, b],
        run_in_server("b", call(1, ["sleep", 1300], limit=150)),
        1000,
        run_in_server("b", call(2, limit=1150)),
    )
    yield case(
        "call_timeout_still_served",
        "A request that timed out in the queue is still handled.",
        [a],
        cast(1, ["sleep", 2300]),
        call(2, limit=150),
        1000,
    )
    yield case(
        "absent_server",
        "Each operation on a dead server and on a free name.",
        [a],
        ["stop", "a", "normal"],
        *(
            action
            for address in ("a", "@n")
            for action in (
                ["call", address, make_message(1)],
                ["cast", address, make_message(2)],
                ["send", address, make_message(3)],
                ["stop", address, "normal"],
                ["get_state", address],
            )
        ),
    )
    yield case(
        "dies_mid_call",
        "Every waiting caller gets the server's exit reason.",
        [a],
        call(1, ret=["noreply"]),
        call(2, ["sleep", 2300], ret=["stop", "normal"]),
        call(3),
        state,
    )
    yield case(
        "killed_mid_call",
        "Killing a busy server fails its call and skips terminate.",
        [make_trapping_server("a")],
        call(1, ["sleep", FOREVER]),
        ["exit", "a", "kill"],
    )
    yield case(
        "calling_self",
        "A server cannot call or stop itself.",
        [make_server("a", name="@n")],
        cast(
            1,
            ["call", "self", make_message(2)],
            ["call", "@n", make_message(3)],
            ["stop", "self", "normal"],
        ),
    )
    yield case(
        "call_deadlock",
        "Two servers calling each other are freed by a timeout.",
        [a, b],
        cast(1, ["call", "b", make_message(2, call(3, limit=2150)), 1150]),
        1000,
    )

    servers = [a, b, make_server("c"), make_server("d")]
    exit_returns = {
        "stop": ["stop", "oops"],
        "raise": RAISE,
        "exit": ["exit", "normal"],
        "bad": ["bad"],
    }
    for name, ret in exit_returns.items():
        yield case(
            f"callbacks_{name}",
            "terminate runs without trapping; only stop hands it the new state.",
            servers,
            call(1, ret=ret),
            ["cast", "b", make_message(2, ret=ret)],
            ["send", "c", make_message(3, ret=ret)],
            ["cast", "d", make_message(4, ret=["noreply", ["continue", make_message(5, ret=ret)]])],
        )
    yield case(
        "reply_from_cast", "Only handle_call may return a reply.", [a], cast(1, ret=["reply"])
    )
    yield case(
        "stop_reply",
        "The reply of a stopping call is sent after terminate.",
        [make_trapping_server("a", 1300)],
        call(1, ret=["stop_reply", "oops"]),
        1000,
    )
    failing_servers = [
        make_server(label, terminate=make_script(ret=["raise", "late"])) for label in "abc"
    ]
    yield case(
        "terminate_raises",
        "A failure in terminate replaces the exit reason.",
        failing_servers,
        call(1, ret=["stop_reply", "normal"]),
        ["stop", "b", "normal"],
        ["call", "c", make_message(2, ret=RAISE)],
    )
    yield case(
        "terminate_keeps_name",
        "The name is held until terminate ends.",
        [make_trapping_server("a", 2300, name="@n")],
        make_stop_cast("a"),
        make_start_action("b", name="@n"),
        ["call", "@n", make_message(1)],
        make_start_action("b", name="@n"),
    )
    yield case(
        "stop_and_logging",
        "Only reasons other than normal and shutdown are logged.",
        [*servers, make_server("e"), make_server("f")],
        *(["stop", address, reason] for address, reason in zip("abcd", REASONS.values())),
        ["cast", "e", make_message(1, ret=RAISE)],
        ["exit", "f", "oops"],
        logs=True,
    )
    yield case(
        "stop_timeout",
        "A stop that times out still takes effect.",
        [a],
        cast(1, ["sleep", 2300]),
        ["stop", "a", "normal", 150],
        1000,
    )
    yield case(
        "stop_overtaken",
        "A stop overtaken by another exit succeeds only if the reasons match.",
        [a],
        cast(1, ["sleep", 2300], ret=["stop", "oops"]),
        ["stop", "a", "normal"],
        ["stop", "a", "oops"],
    )
    yield case(
        "names",
        "A name is exclusive and is freed however the server ends.",
        [make_server("a", name="@n")],
        ["whereis", "@n"],
        make_start_action("b", name="@n"),
        ["exit", "a", "kill"],
        ["whereis", "@n"],
        make_start_action("b", name="@n"),
        ["call", "@n", make_message(1)],
    )
    yield case(
        "no_callbacks",
        "Only a missing handle_info, terminate or code_change is harmless.",
        [make_server("a", bare=True), make_server("b", bare=True), make_server("d", bare=True)],
        ["send", "a", make_message(1)],
        ["suspend", "a"],
        ["change_code", "a", make_message(2)],
        ["resume", "a"],
        state,
        call(3),
        ["cast", "b", make_message(4)],
        make_start_action("c", ret=["ok", ["continue", make_message(5)]], bare=True),
        ["stop", "d", "normal"],
    )

    yield case(
        "suspend",
        "A suspended server answers only system messages; suspends do not nest.",
        [a],
        ["suspend", "a"],
        ["suspend", "a"],
        cast(1),
        call(2),
        state,
        ["resume", "a"],
        ["resume", "a"],
    )
    yield case(
        "stop_suspended",
        "stop passes the messages a suspended server has queued.",
        [a],
        ["suspend", "a"],
        call(1),
        ["stop", "a", "normal"],
    )
    yield case(
        "replace_state",
        "A failing replacement leaves the server as it was.",
        [a],
        ["replace_state", "a", 100],
        ["replace_state", "a", "raise"],
        call(1),
    )
    yield case(
        "change_code",
        "A code change needs a suspended server and keeps the state on failure.",
        [a],
        ["change_code", "a", make_message(1)],
        ["suspend", "a"],
        ["change_code", "a", make_message(2)],
        ["change_code", "a", make_message(3, ret=["error", "no"])],
        ["change_code", "a", make_message(4, ret=RAISE)],
        ["resume", "a"],
        call(5),
    )


def generate_process_cases() -> Iterator[JsonObject]:
    case = make_case_factory("process")
    a, b, c, t = make_server("a"), make_server("b"), make_server("c"), make_trapping_server("t")

    for name, reason in {**REASONS, "kill": "kill"}.items():
        yield case(
            f"signal_{name}",
            "An exit signal to a plain and to a trapping process.",
            [a, b, t],
            run_in_server("a", ["exit", "b", reason]),
            run_in_server("a", ["exit", "t", reason]),
        )
        exit_action = ["exit", "a", "kill"] if reason == "kill" else make_stop_cast("a", reason)
        yield case(
            f"link_{name}",
            "How an exit travels along links and monitors.",
            [a, b, c, t, make_server("m")],
            run_in_server("b", ["link", "a"], ["link", "c"]),
            run_in_server("t", ["link", "a"]),
            run_in_server("m", ["monitor", "a"]),
            exit_action,
        )
        yield case(
            f"parent_{name}",
            "A trapping server terminates when its parent exits.",
            [a],
            run_in_server("a", ["start_link", b], ["start_link", t]),
            exit_action,
        )
    yield case(
        "parent_signal",
        "A signal from a living parent also ends a trapping server.",
        [a],
        run_in_server("a", ["start_link", t]),
        run_in_server("a", ["exit", "t", "normal"]),
    )
    yield case(
        "parent_unlinked",
        "A server unlinked from its parent outlives it.",
        [a],
        run_in_server("a", ["start_link", t], ["unlink", "t"]),
        make_stop_cast("a"),
    )
    yield case(
        "start_has_no_parent",
        "The starter of an unlinked server is no parent to it.",
        [a],
        run_in_server("a", ["start", t], ["link", "t"]),
        make_stop_cast("a"),
    )
    yield case(
        "chain_stops_at_trap",
        "A trapping process shields those behind it.",
        [a, b, t, c],
        run_in_server("b", ["link", "a"], ["link", "t"]),
        run_in_server("c", ["link", "t"]),
        make_stop_cast("a"),
        make_stop_cast("t", "shutdown"),
    )
    yield case(
        "link_cycle",
        "A ring of links goes down once.",
        [a, b, c],
        run_in_server("a", ["link", "b"]),
        run_in_server("b", ["link", "c"]),
        run_in_server("c", ["link", "a"]),
        make_stop_cast("a"),
    )
    yield case(
        "link_is_single",
        "Linking twice makes one link, which either end can remove.",
        [a, b, t],
        run_in_server(
            "t", ["link", "a"], ["link", "a"], ["link", "b"], ["link", "b"], ["link", "self"]
        ),
        run_in_server("b", ["unlink", "t"]),
        make_stop_cast("a"),
        make_stop_cast("b"),
    )
    yield case(
        "link_to_dead",
        "Linking to a dead process fails, or sends noproc if trapping.",
        [a, b, t],
        make_stop_cast("a"),
        run_in_server("b", ["link", "a"]),
        run_in_server("t", ["link", "a"]),
        run_in_server("b", ["unlink", "a"], ["exit", "a", "kill"]),
    )
    yield case(
        "unlink_keeps_message",
        "unlink leaves an exit message already queued.",
        [a, t],
        run_in_server("t", ["link", "a"], ["sleep", 1300], ["unlink", "a"]),
        make_stop_cast("a"),
    )
    yield case(
        "trap_toggle",
        "Trapping is decided when the signal arrives.",
        [a],
        run_in_server("a", ["trap", True], ["sleep", 1300], ["trap", False]),
        ["exit", "a", "oops"],
        ["exit", "a", "oops"],
    )
    yield case(
        "signal_interrupts",
        "A fatal signal cuts short a callback and terminate.",
        [a, make_server("b", terminate=make_script(["sleep", FOREVER]))],
        run_in_server("a", ["sleep", FOREVER]),
        ["exit", "a", "oops"],
        make_stop_cast("b", "normal"),
        ["exit", "b", "oops"],
    )
    yield case(
        "monitors_stack",
        "Each monitor fires once; demonitor removes just one.",
        [a, b],
        run_in_server("b", *[["monitor", "a"]] * 3, ["demonitor", "a", False]),
        make_stop_cast("a"),
    )
    yield case(
        "monitor_is_one_way",
        "The end of a watcher does nothing to the watched.",
        [a, t],
        run_in_server("a", ["monitor", "t"]),
        make_stop_cast("a"),
    )
    yield case(
        "monitor_dead",
        "Monitoring a dead process or a free name gives noproc.",
        [a, b],
        make_stop_cast("a"),
        run_in_server("b", ["monitor", "a"]),
        run_in_server("b", ["monitor", "@n"]),
    )
    yield case(
        "monitor_name",
        "A monitor by name follows the process that held it.",
        [make_server("a", name="@n"), b],
        run_in_server("b", ["monitor", "@n"]),
        make_stop_cast("a"),
        ["start", make_server("c", name="@n")],
        make_stop_cast("c"),
    )
    yield case(
        "demonitor_flush",
        "Only flush removes a down message already queued.",
        [a, b, c],
        run_in_server("b", ["monitor", "a"], ["sleep", 2300], ["demonitor", "a", True]),
        run_in_server("c", ["monitor", "a"], ["sleep", 1600], ["demonitor", "a", False]),
        make_stop_cast("a"),
    )
    yield case(
        "timers",
        "Timers fire in deadline order and can be cancelled once.",
        [a],
        run_in_server(
            "a",
            *(
                ["send_after", "self", make_message(n), ms]
                for n, ms in ((1, 600), (2, 300), (3, 2300))
            ),
        ),
        ["cancel_timer", 3],
        ["cancel_timer", 3],
        ["cancel_timer", 1],
    )
    yield case(
        "timer_lifetime",
        "A timer outlives its creator but not its target.",
        [a, b],
        run_in_server(
            "a",
            ["send_after", "b", make_message(1), 2300],
            ["send_after", "self", make_message(2), FOREVER],
        ),
        make_stop_cast("a"),
        ["cancel_timer", 2],
    )
    yield case(
        "timer_to_name",
        "A timer looks up a name when it fires.",
        [],
        ["send_after", "@n", make_message(1), 300],
        ["send_after", "@n", make_message(2), 1300],
        ["start", make_server("a", name="@n")],
    )
    yield case(
        "quirk_normal_to_self",
        "A normal signal to oneself is fatal unless trapped.",
        [a],
        run_in_server("a", ["exit", "self", "normal"]),
    )
    yield case(
        "quirk_own_parent",
        "An unlinked server takes its own signal for its parent's.",
        [t],
        run_in_server("t", ["exit", "self", "oops"]),
    )
    yield case(
        "quirk_kill_as_reason",
        "Over a link, the reason kill is an ordinary reason.",
        [a, b, t],
        run_in_server("a", ["link", "b"], ["link", "t"]),
        make_stop_cast("a", "kill"),
    )


# Random scenarios


class RandomSource(random.Random):
    """The random choices that all the families share."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.tags = itertools.count(1)

    def draw_boolean(self, probability: float) -> bool:
        return self.random() < probability

    def choose_weighted(self, **weights: float) -> str:
        return self.choices(list(weights), list(weights.values()))[0]

    def choose_reason(self) -> Any:
        return self.choice([*REASONS.values(), "oops"])

    def choose_exit(self) -> Action:
        stops: list[Action] = [["stop", self.choose_reason()]] * 3
        return self.choice([*stops, ["exit", self.choose_reason()], RAISE, ["bad"]])

    def make_message(self, *do: Action, ret: Action | None = None) -> JsonObject:
        return make_message(next(self.tags), *do, ret=ret)


class RandomSupervisor:
    """A tree of up to three levels, then crashes and management calls."""

    def __init__(self, rng: RandomSource) -> None:
        self.rng = rng
        self.mode = rng.choose_weighted(quick=4, slow=4, window=2)
        self.numbers = itertools.count(1)
        self.supervisors: list[JsonObject] = []
        self.workers: list[JsonObject] = []
        self.children: dict[str, list[JsonObject]] = {}
        self.killable: set[str] = set()  # supervisors below which nothing traps exits
        self.stopped: list[tuple[str, str]] = []
        self.probably_exited: set[str] = set()  # so that few steps target dead processes

    def make_worker(self, parent: JsonObject, added: bool) -> JsonObject:
        rng = self.rng
        node = make_server(f"w{next(self.numbers)}")
        if parent["id"] not in self.killable and rng.draw_boolean(0.6):
            node["trap"] = True
            if self.mode == "slow" and rng.draw_boolean(0.7):
                node["terminate"] = make_script(["sleep", rng.choice(SLEEP_DURATIONS)])
            elif rng.draw_boolean(0.1):
                node["terminate"] = make_script(ret=["raise", "late"])
        if rng.draw_boolean(0.55):
            node["shutdown"] = rng.choice(
                ["brutal_kill", "infinity", *TIMEOUTS, 1150 if "trap" in node else 0]
            )
        if rng.draw_boolean(0.25):
            fault = rng.choice([*FAILURES, ["ignore"], ["stop", "normal"]])
            successful_start_count = (
                0 if rng.draw_boolean(0.5 if added else 0.05) else rng.randint(1, 2)
            )
            if not successful_start_count:
                self.probably_exited.add(node["id"])
            recovery = [None] if rng.draw_boolean(0.88) else []
            node["init"] = make_init_scripts(
                *[None] * successful_start_count, *[fault] * rng.randint(1, 2), *recovery
            )
        self.workers.append(node)
        return node

    def make_supervisor_node(self, depth: int) -> JsonObject:
        rng = self.rng
        label = f"s{next(self.numbers)}"
        if rng.draw_boolean(0.12 if depth == 1 else 0.25):
            node = make_dynamic_supervisor(
                label, **({"max_children": rng.randint(1, 3)} if rng.draw_boolean(0.5) else {})
            )
        else:
            node = make_supervisor(label, strategy=rng.choice(STRATEGIES))
            if rng.draw_boolean(0.12 if depth == 1 else 0.35):
                node["auto_shutdown"] = rng.choice(["any_significant", "all_significant"])
        if rng.draw_boolean(0.88):
            node["max_restarts"] = rng.choice([2, 4, 6, 8, 12] if depth == 1 else [0, 1, 1, 2, 4])
        if self.mode == "window":
            node["max_restarts"] = rng.randint(2, 3)
        node["max_seconds"] = 2 if self.mode == "window" else 3600
        if rng.draw_boolean(0.08 if depth == 1 else 0.3):
            self.killable.add(label)
        self.supervisors.append(node)
        self.children[label] = []
        if "children" in node:
            node["children"] = [
                self.make_child(node, depth) for _ in range(rng.randint(2, 4 if depth == 1 else 3))
            ]
        return node

    def make_child(self, parent: JsonObject, depth: int, added: bool = False) -> JsonObject:
        rng = self.rng
        has_capacity = depth < 3 and len(self.supervisors) < 4 and parent["id"] not in self.killable
        if has_capacity and rng.draw_boolean(0.3):
            node = self.make_supervisor_node(depth + 1)
            if node["id"] in self.killable and rng.draw_boolean(0.5):
                node["shutdown"] = rng.choice(["brutal_kill", 1150])
        else:
            node = self.make_worker(parent, added)
        significant = "auto_shutdown" in parent and rng.draw_boolean(0.45)
        if significant or rng.draw_boolean(0.4):
            node["restart"] = rng.choice(RESTARTS[significant:])
        if significant:
            node["significant"] = True
        self.children[parent["id"]].append(node)
        return node

    def choose_node(self, nodes: Sequence[JsonObject]) -> JsonObject:
        return self.rng.choices(
            nodes, [0.05 if node["id"] in self.probably_exited else 1 for node in nodes]
        )[0]

    def mark_exited(self, node: JsonObject) -> None:
        self.probably_exited.add(node["id"])
        for child in self.children.get(node["id"], []):
            self.mark_exited(child)

    def add_child(self, parent: JsonObject) -> Action:
        depth = 2 if parent is self.supervisors[0] else 3
        return ["start_child", parent["id"], self.make_child(parent, depth, added=True)]

    def choose_crash(self) -> Action:
        rng = self.rng
        target_worker = self.choose_node(self.workers)
        label = target_worker["id"]
        if target_worker.get("restart", "permanent") != "permanent":
            self.mark_exited(target_worker)
        if rng.draw_boolean(0.3):
            return ["exit", label, rng.choice(["kill", "kill", rng.choose_reason()])]
        if self.mode == "slow" and rng.draw_boolean(0.15):
            return [
                "cast",
                label,
                rng.make_message(
                    ["sleep", rng.choice(SLEEP_DURATIONS)], ret=rng.choice([None, RAISE])
                ),
            ]
        return [
            rng.choice(["cast", "cast", "call"]),
            label,
            rng.make_message(ret=rng.choose_exit()),
        ]

    def choose_action(self) -> Action:
        rng = self.rng
        parent = self.choose_node(self.supervisors)
        label, children = parent["id"], self.children[parent["id"]]
        is_dynamic = parent["kind"] == "dynamic"
        operation = rng.choose_weighted(
            crash=11,
            start_child=3 if is_dynamic else 1.5,
            terminate_child=2,
            revisit=8 if self.stopped else 0.7,
            signal=2.5,
        )
        if operation == "start_child" or not children or not self.workers:
            if children and not is_dynamic and rng.draw_boolean(0.3):
                return ["start_child", label, rng.choice(children)]
            return self.add_child(parent)
        target = self.choose_node(children)
        child = target["id"]
        if operation == "terminate_child":
            self.mark_exited(target)
            if not is_dynamic:
                self.stopped.append((label, child))
            return [operation, label, child]
        if operation == "revisit" and (self.stopped or not is_dynamic):
            pair = self.stopped.pop() if self.stopped else (label, child)
            return [rng.choice(["restart_child", "restart_child", "delete_child"]), *pair]
        if operation == "signal" and parent is not self.supervisors[0]:
            if label in self.killable:
                return ["exit", label, "kill"]
            return [rng.choice(["stop", "stop", "exit"]), label, rng.choose_reason()]
        action = self.choose_crash()
        return [*action, "infinity"] if action[0] == "call" else action

    def choose_window_waits(self, count: int) -> list[int]:
        """Waits that put no two steps 2 to 3 s apart, where Elixir's window is inexact."""
        waits: list[int] = []
        while len(waits) < count:
            wait = self.rng.choice([250, 250, 250, 1700, 1700, 3300])
            if not any(1800 < gap < 3200 for gap in itertools.accumulate([wait, *reversed(waits)])):
                waits.append(wait)
        return waits

    def build(self) -> tuple[list[JsonObject], list[Step]]:
        rng = self.rng
        root = self.make_supervisor_node(1)
        empty = [node for node in self.supervisors if node["kind"] == "dynamic"]
        actions = [self.add_child(node) for node in empty for _ in range(rng.randint(2, 3))]
        actions += [self.choose_action() for _ in range(rng.randint(5, 9))]
        if rng.draw_boolean(0.08):
            invalid_options: list[JsonObject] = [
                {"restart": "sometimes"},
                {"shutdown": "soon"},
                {"significant": True},
            ]
            actions.insert(
                0, ["start_child", root["id"], make_server("x", **rng.choice(invalid_options))]
            )
        steps: list[Step] = list(actions)
        if self.mode == "window":
            steps = [
                make_timed_step(action, wait)
                for action, wait in zip(actions, self.choose_window_waits(len(actions)))
            ]
        if root["id"] in self.killable:
            steps.append(["exit", root["id"], "kill"])
        elif rng.draw_boolean(0.7):
            steps.append(["stop", root["id"], rng.choose_reason()])
        if self.mode == "slow":
            steps += [1000, 4000]
        return [root], steps


class RandomGenServer:
    """One named server under test, started again after it ends, and a server that calls it."""

    def __init__(self, rng: RandomSource) -> None:
        self.rng = rng
        self.deferred: list[int] = []
        self.timer_delays = [rng.choice([0, 1000]) + ms for ms in (550, 650, 750, 850)]
        self.suspended = False
        self.probably_exited = False

    def choose_next_action(self, depth: int) -> list[Action]:
        match self.rng.choose_weighted(
            nothing=5, timeout=2, hibernate=0.7, more=2 if depth < 2 else 0
        ):
            case "timeout":
                return [["timeout", self.rng.choice([0, *IDLE_TIMEOUTS])]]
            case "hibernate":
                return [["hibernate"]]
            case "more":
                return [["continue", self.choose_message("continue", depth + 1)]]
        return []

    def choose_work(self, depth: int) -> list[Action]:
        rng = self.rng
        do: list[Action] = []
        if rng.draw_boolean(0.25):
            do.append(["sleep", rng.choice(SLEEP_DURATIONS)])
        if depth < 2 and rng.draw_boolean(0.12):
            do.append(
                [rng.choice(["send", "cast"]), "self", self.choose_message("cast", depth + 1)]
            )
        if depth < 2 and self.timer_delays and rng.draw_boolean(0.08):
            delay = self.timer_delays.pop()
            do.append(["send_after", "self", self.choose_message("info", depth + 1), delay])
        if self.deferred and rng.draw_boolean(0.4):
            do.append(["reply", self.deferred.pop(0), "deferred"])
        if rng.draw_boolean(0.03):
            do.append(["call", "self", rng.make_message(), 150])
        return do

    def choose_message(self, callback: str, depth: int = 0) -> JsonObject:
        rng = self.rng
        do = self.choose_work(depth)
        if rng.draw_boolean(0.13):
            self.probably_exited = True
            with_reply = callback == "call" and rng.draw_boolean(0.4)
            return rng.make_message(
                *do, ret=["stop_reply", rng.choose_reason()] if with_reply else rng.choose_exit()
            )
        verb = "reply" if callback == "call" and rng.draw_boolean(0.75) else "noreply"
        message = rng.make_message(*do, ret=[verb, *self.choose_next_action(depth)])
        if callback == "call" and verb == "noreply":
            self.deferred.append(message["tag"])
        return message

    def make_node(self, label: str) -> JsonObject:
        rng = self.rng
        node = make_server(label, name="@n")
        self.probably_exited = self.suspended = False
        if rng.draw_boolean(0.4):
            node["trap"] = True
        if rng.draw_boolean(0.15):
            node["init"] = make_init_scripts(
                rng.choice([*FAILURES, ["ignore"], ["stop", "normal"]])
            )
            self.probably_exited = True
        elif rng.draw_boolean(0.6):
            node["init"] = [
                make_script(*self.choose_work(1), ret=["ok", *self.choose_next_action(0)])
            ]
        if rng.draw_boolean(0.25):
            node["timeout"] = rng.choice(TIMEOUTS)
        if rng.draw_boolean(0.4):
            do = [["sleep", rng.choice(SLEEP_DURATIONS)]] if rng.draw_boolean(0.7) else []
            node["terminate"] = make_script(
                *do, ret=rng.choice([None, None, ["raise", "late"], ["exit", "other"]])
            )
        if rng.draw_boolean(0.2):
            node["on_timeout"] = make_script(ret=rng.choose_exit())
        return node

    def choose_system_action(self, address: str) -> Action:
        rng = self.rng
        operation = rng.choose_weighted(
            toggle=3, get_state=2, replace_state=1.5, change_code=4 if self.suspended else 0.4
        )
        if operation == "toggle":
            self.suspended = not self.suspended
            return ["suspend" if self.suspended else "resume", address]
        if operation == "replace_state":
            return [operation, address, rng.choice([100, 100, "raise"])]
        if operation == "change_code":
            return [
                operation,
                address,
                rng.make_message(ret=rng.choice([None, None, ["error", "no"], RAISE])),
            ]
        return [operation, address]

    def choose_action(self) -> Action:
        rng = self.rng
        address = rng.choice(["a", "@n"])
        operation = rng.choose_weighted(
            call=6,
            cast=3,
            send=2,
            relay=1,
            system=16 if self.suspended else 3,
            stop=0.8,
            exit=0.7,
            whereis=0.3,
            reply=2 if self.deferred else 0,
            start=25 if self.probably_exited else 0.4,
        )
        match operation:
            case "call":
                return [
                    operation,
                    address,
                    self.choose_message(operation),
                    rng.choice([*TIMEOUTS, "infinity"]),
                ]
            case "cast" | "send":
                return [operation, address, self.choose_message(operation)]
            case "relay":
                return [
                    "cast",
                    "b",
                    rng.make_message(
                        ["call", address, self.choose_message("call"), rng.choice(TIMEOUTS[:2])]
                    ),
                ]
            case "system":
                return self.choose_system_action(address)
            case "stop":
                self.probably_exited = True
                return [
                    operation,
                    address,
                    rng.choose_reason(),
                    rng.choice([*TIMEOUTS, "infinity"]),
                ]
            case "exit":
                self.probably_exited = True
                return [
                    operation,
                    "a",
                    rng.choice(["kill", rng.choose_reason(), rng.choose_reason()]),
                ]
            case "whereis":
                return [operation, "@n"]
            case "reply":
                return [operation, self.deferred.pop(), "outside"]
        return ["start", self.make_node("a")]

    def build(self) -> tuple[list[JsonObject], list[Step]]:
        nodes = [make_server("b"), self.make_node("a")]
        steps: list[Step] = [self.choose_action() for _ in range(self.rng.randint(8, 14))]
        return nodes, [*steps, 3000]


class RandomProcess:
    """Servers joined by links and monitors, then made to exit.

    Links and monitors form a forest, so an exit signal has one route to each process
    and no mailbox is fed by two racing senders.
    """

    def __init__(self, rng: RandomSource) -> None:
        self.rng = rng
        self.labels = list("abcdef"[: rng.randint(4, 6)])
        self.group = {label: label for label in self.labels}
        self.relations: list[tuple[str, str, str]] = []
        self.timers: list[int] = []
        self.timer_delays = [rng.choice([0, 1000, 2000]) + ms for ms in (200, 400, 600, 800)]
        self.ended: set[str] = set()

    def make_node(self, label: str) -> JsonObject:
        return make_trapping_server(label) if self.rng.draw_boolean(0.45) else make_server(label)

    def choose_process(self) -> str:
        return self.rng.choice(
            [label for label in self.labels if label not in self.ended] or self.labels
        )

    def run_in_server(self, label: str, action: Action) -> Action:
        return ["cast", label, self.rng.make_message(action)]

    def add_link_or_monitor(self) -> Action:
        rng = self.rng
        actor = self.choose_process()
        unrelated_labels = [
            label for label in self.labels if self.group[label] != self.group[actor]
        ]
        if self.relations and (not unrelated_labels or rng.draw_boolean(0.15)):
            operation, actor, other = rng.choice(self.relations)
            return self.run_in_server(actor, [operation, other])
        if rng.draw_boolean(0.22):
            child = f"k{len(self.labels)}"
            self.labels.append(child)
            self.group[child] = self.group[actor]
            self.relations.append(("link", actor, child))
            return self.run_in_server(actor, ["start_link", self.make_node(child)])
        operation, other = rng.choose_weighted(link=3, monitor=2), rng.choice(unrelated_labels)
        merged_group = self.group[other]
        self.group.update(
            {label: self.group[actor] for label, root in self.group.items() if root == merged_group}
        )
        self.relations.append((operation, actor, other))
        return self.run_in_server(actor, [operation, other])

    def choose_action(self) -> Action:
        rng = self.rng
        actor = self.choose_process()
        match rng.choose_weighted(
            relate=2,
            unrelate=1.5,
            trap=1,
            signal=4,
            finish=3,
            timer=1.2 if self.timer_delays else 0,
            cancel=1.2 if self.timers else 0,
        ):
            case "relate":
                return self.add_link_or_monitor()
            case "unrelate":
                operation, actor, other = rng.choice(self.relations)
                if operation == "monitor":
                    return self.run_in_server(actor, ["demonitor", other, rng.draw_boolean(0.5)])
                actor, other = rng.sample([actor, other], 2)
                return self.run_in_server(actor, ["unlink", other])
            case "trap":
                return self.run_in_server(actor, ["trap", rng.draw_boolean(0.6)])
            case "signal":
                other = rng.choice([label for label in self.labels if label != actor])
                reason = rng.choice(["kill", rng.choose_reason(), rng.choose_reason()])
                if reason == "kill":
                    self.ended.add(other)
                return (
                    self.run_in_server(actor, ["exit", other, reason])
                    if rng.draw_boolean(0.6)
                    else ["exit", other, reason]
                )
            case "timer":
                message = rng.make_message(ret=rng.choice([None, rng.choose_exit()]))
                self.timers.append(message["tag"])
                return self.run_in_server(
                    actor, ["send_after", self.choose_process(), message, self.timer_delays.pop()]
                )
            case "cancel":
                return ["cancel_timer", self.timers[-1]]
        self.ended.add(actor)
        return ["cast", actor, rng.make_message(ret=rng.choose_exit())]

    def build(self) -> tuple[list[JsonObject], list[Step]]:
        nodes = [self.make_node(label) for label in self.labels]
        steps: list[Step] = [self.add_link_or_monitor() for _ in range(self.rng.randint(3, 6))]
        steps += [self.choose_action() for _ in range(self.rng.randint(5, 8))]
        return nodes, [*steps, 2000]


Builder = type[RandomSupervisor] | type[RandomGenServer] | type[RandomProcess]
FAMILIES: dict[str, tuple[Callable[[], Iterator[JsonObject]], Builder]] = {
    "supervisor": (generate_supervisor_cases, RandomSupervisor),
    "gen_server": (generate_gen_server_cases, RandomGenServer),
    "process": (generate_process_cases, RandomProcess),
}


def generate_scenarios(
    family: str, seed: int, count: int, with_directed: bool
) -> Iterator[JsonObject]:
    directed, builder = FAMILIES[family]
    if with_directed:
        yield from directed()
    for index in range(count):
        name = f"random_{seed}_{index}"
        yield make_scenario(family, name, *builder(RandomSource(f"{family}/{name}")).build())


def main() -> None:
    parser = argparse.ArgumentParser(description="Write conformance scenarios to standard output.")
    parser.add_argument("--family", choices=FAMILIES, required=True)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=100, help="number of random scenarios")
    parser.add_argument("--directed", action="store_true", help="put the named scenarios first")
    args = parser.parse_args()
    for item in generate_scenarios(args.family, args.seed, args.count, args.directed):
        print(json.dumps(item, separators=(",", ":")))


if __name__ == "__main__":
    main()
