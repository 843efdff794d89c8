import argparse
from pathlib import Path

import trio_otp as otp

from .tree import build_tree


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


parser = argparse.ArgumentParser(
    prog="python -m examples.jobs",
    description="Compute checksums of files, as jobs that survive crashes.",
    formatter_class=argparse.ArgumentDefaultsHelpFormatter,
)
parser.add_argument("directory", type=Path, help="the directory whose files jobs may name")
parser.add_argument("database", type=Path, help="the SQLite file, created if it is missing")
parser.add_argument("--port", type=int, default=8000, help="0 selects a free port")
parser.add_argument("--workers", type=parse_positive_int, default=4, help="maximum concurrent jobs")
parser.add_argument("--backlog", type=parse_positive_int, default=100, help="maximum queued jobs")
parser.add_argument("--drain", type=parse_positive_int, default=5, help="shutdown timeout of a job")
options = parser.parse_args()

for directory in (options.directory, options.database.parent):
    if not directory.is_dir():
        parser.error(f"{directory} is not a directory")
if not 0 <= options.port <= 65535:
    parser.error("--port must be from 0 to 65535")
otp.run(build_tree(**vars(options)), shutdown=options.drain + 20)
