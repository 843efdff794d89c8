"""A separate program that copies a database periodically: `backup.py DATABASE COPY SECONDS`."""

import os
import select
import sqlite3
import sys
from contextlib import closing


def copy_database(database: str, backup_path: str) -> None:
    # Renamed when complete, so that a kill never corrupts the previous backup.
    temporary_path = f"{backup_path}.part"
    with (
        closing(sqlite3.connect(database)) as source,
        closing(sqlite3.connect(temporary_path)) as target,
    ):
        source.backup(target)
    os.replace(temporary_path, backup_path)


if __name__ == "__main__":
    database, backup_path, seconds = sys.argv[1:]
    while True:
        copy_database(database, backup_path)
        # Standard input is a pipe from the runner. It closes even if the runner dies of SIGKILL.
        if select.select([sys.stdin], [], [], float(seconds))[0]:
            break
