"""One fixed scenario that covers startup, calls, crashes, backoff, idle servers and shutdown."""

import trio_otp as otp

from .actors import Node


def create_tree():
    backoff = otp.Backoff(0.3, 2, jitter=0)
    inner = Node("block", "block", {"shutdown": 3}, {"strategy": "one_for_all"})
    inner.children = [
        Node("x", "terminating", stop_seconds=0.5),
        Node("y", "function", stop_seconds=0.5),
    ]
    key_options = {"hibernate_after": 0, "keep_mailbox": True}
    key = Node("key", "no_init_terminating", key_options, stop_seconds=0.5, keyed_supervisor="keys")
    return Node(
        "root",
        "supervisor",
        policy={"strategy": "rest_for_one", "max_restarts": 99},
        children=[
            Node("a", "terminating", {"mailbox_size": 2}, start_seconds=0.5, stop_seconds=0.5),
            Node("keys", "keyed", policy={"passivate_after": 0.25}, children=[key]),
            Node("idle", "no_init", {"idle_timeout": 300}),
            Node("pool", "dynamic", policy={"max_restarts": 9}),
            Node("db", "lifespan", {"backoff": backoff}, stop_seconds=0.5, failed_starts=(1, 3)),
            inner,
            Node("z", "graceful_function", {"shutdown": 1}, stop_seconds=9),
        ],
    )


OPERATIONS = [
    ("wait_for_startup", 0),
    ("add_child", "pool", Node("p", "server", start_seconds=0.5), True, 1),
    ("cast", "key", "crash", None, "s", 0),
    ("cast", "key", "reply", None, "s", 0),
    ("call", "a", "relay", "db", "none", False, False, 0),
    ("call", "a", "sleep", None, "timeout", True, False, 0),
    ("cast", "a", "timeout", None, "s", 0),
    ("cast_wait", "a", 99, 1.0),
    ("call", "key", "reply", None, "none", False, False, 0),  # It races the passivation.
    ("call", "p", "defer", None, "none", False, False, 1),
    ("start_task", "root", False, 0),
    ("cast", "x", "failing_helper", None, "s", 2.0),
    ("send_system_message", "a", "change", 0),
    ("call", "p", "crash", None, "none", False, False, 2),
    ("send_exit", "db", otp.KILL, 0),
    ("call", "db", "hibernate", None, "none", False, True, 9.0),
    ("manage_child", "pool", "terminate_child", "p", 0),
    ("stop_process", "x", 0),
]
