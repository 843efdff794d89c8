"""Reading the state of OS processes from /proc."""

import contextlib
import os
from pathlib import Path


def _read_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def get_child_pids():
    """Zombies are included."""
    pids = set()
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(_read_status(directory.name)["PPid"]) == os.getpid():
                pids.add(int(directory.name))
    return pids


def get_state(pid):
    """Return the letter that `ps` shows. It is "X" once the process has been reaped."""
    try:
        return _read_status(pid)["State"][0]
    except OSError:
        return "X"


def is_running(pid):
    return get_state(pid) not in "ZX"


def get_cpu_seconds(pid):
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    except OSError:
        return 0


def get_rss_bytes(pid="self"):
    return int(_read_status(pid)["VmRSS"].split()[0]) << 10


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))
