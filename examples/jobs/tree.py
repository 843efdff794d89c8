"""The runner's tree."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import trio_otp as otp

from . import backup
from .store import Store
from .web import serve_http
from .workers import run_worker

BACKUP_SECONDS = 60


def build_tree(
    directory: Path, database: Path, *, port: int, workers: int, backlog: int, drain: int
) -> otp.ChildSpec[otp.Supervisor]:
    # Restarts after a backoff do not count toward the limit, so failing jobs cannot stop the pool.
    worker = otp.child(run_worker, directory, shutdown=drain, backoff=otp.Backoff(maximum=1))
    pool = otp.dynamic_supervisor([otp.child(worker, id=n) for n in range(workers)], id="workers")
    # A restarted store has lost its job assignments, so the workers restart with it.
    queue = otp.supervisor([(Store, database, backlog), pool], id="queue", strategy="rest_for_one")
    backups = otp.child(
        partial(otp.run_program, stdin=subprocess.PIPE),
        [sys.executable, backup.__file__, database, f"{database}.backup", str(BACKUP_SECONDS)],
        id="backup",
        backoff=otp.Backoff(),
    )
    return otp.supervisor([queue, backups, otp.child(serve_http, port, id="web")], id="jobs")
