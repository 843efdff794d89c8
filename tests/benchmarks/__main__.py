"""Run the benchmarks and print Markdown. docs/performance.md describes the method."""

import argparse
import compileall
import fnmatch
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import comparison, load, scaling
from .adapters import UVLOOP_VARIABLE
from .workloads import WORKLOADS

SUITES = {"peers": WORKLOADS, "scaling": scaling.CASES, "load": load.CASES}
DESCRIBE_INTERPRETER = """
import compileall, platform, trio, trio_otp
compileall.compile_dir(trio_otp.__path__[0], quiet=1)
print(f"{platform.python_implementation()} {platform.python_version()}, trio {trio.__version__},"
      f" trio_otp from {trio_otp.__path__[0]}")
"""


def find_installed_libraries():
    missing = {"casty": not importlib.util.find_spec("casty"), "elixir": not shutil.which("elixir")}
    return [name for name in comparison.LIBRARIES if not missing.get(name)]


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog=" ".join(f"Rows of {suite}: {', '.join(rows)}." for suite, rows in SUITES.items()),
    )
    parser.add_argument("--only", choices=SUITES, help="run one suite")
    parser.add_argument("--rows", nargs="+", default=["*"], help="row names or glob patterns")
    parser.add_argument(
        "--libraries", nargs="+", choices=comparison.LIBRARIES, default=find_installed_libraries()
    )
    parser.add_argument("--rounds", type=int, help="default: 5 for peers, 2 for scaling")
    parser.add_argument("--sizes", nargs="+", type=int, default=scaling.SIZES, help="for scaling")
    parser.add_argument("--uvloop", action="store_true", help="run the asyncio peers on uvloop")
    parser.add_argument(
        "--baseline",
        metavar="PYTHON",
        type=os.path.abspath,
        help="also measure, in turn, the trio_otp that this interpreter has installed",
    )
    options = parser.parse_args()
    suites = {suite: SUITES[suite] for suite in SUITES if options.only in (None, suite)}
    for pattern in options.rows:
        if not any(fnmatch.filter(rows, pattern) for rows in suites.values()):
            parser.error(f"--rows {pattern!r} matches no row; --help lists them")
    options.selected_rows = {
        suite: [row for row in rows if any(fnmatch.fnmatch(row, each) for each in options.rows)]
        for suite, rows in suites.items()
    }
    return options


def main():
    options = parse_arguments()
    if options.uvloop:
        os.environ[UVLOOP_VARIABLE] = "1"
    # Compiling during an import leaves free memory behind, which would lower the memory figures.
    compileall.compile_dir(Path(__file__).parent, quiet=1)
    for python in filter(None, (sys.executable, options.baseline)):
        subprocess.run([python, "-P", "-c", DESCRIBE_INTERPRETER], check=True)
    if rows := options.selected_rows.get("peers"):
        print()
        comparison.compare_libraries(rows, options.libraries, options.rounds or 5, options.baseline)
    if rows := options.selected_rows.get("scaling"):
        print()
        comparison.run_scaling_benchmarks(
            rows, options.sizes, options.rounds or 2, options.baseline
        )
    if rows := options.selected_rows.get("load"):
        print()
        comparison.run_load_benchmarks(rows, options.baseline)


main()
