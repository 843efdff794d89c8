"""Runs the benchmarks in worker processes and prints Markdown tables."""

import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from . import scaling
from .measurement import print_table_header, print_table_row
from .worker import BenchmarkFailed, open_worker
from .workloads import WORKLOADS

TRIO_PEERS = ("triotp", "fauxtp")
PEERS = (*TRIO_PEERS, "casty", "everything_is_an_actor")
LIBRARIES = ("trio_otp", *PEERS, "trio", "elixir")
BASELINE = "baseline"


@dataclass(frozen=True)
class Column:
    name: str
    python: str
    arguments: tuple[str, ...]


def measure_in_turn(columns, round_count, *, warm_up=True):
    """Run one round of each column, then the next round. Return each column's results by name.

    The baseline has no entry if it fails, as it does for an option that its version lacks.
    """
    with contextlib.ExitStack() as stack:
        workers = {
            column.name: stack.enter_context(
                open_worker(
                    column.python,
                    *column.arguments,
                    stderr=subprocess.DEVNULL if column.name == BASELINE else None,
                )
            )
            for column in columns
        }
        results = {name: [] for name in workers}
        for _ in range(warm_up + round_count):
            for name in list(results):
                try:
                    results[name].append(workers[name]())
                except BenchmarkFailed:
                    if name != BASELINE:
                        raise
                    del results[name]
    return {name: values[warm_up:] for name, values in results.items()}


def measure_elixir(round_count):
    command = ["elixir", Path(__file__).with_name("elixir.exs")]
    rounds = [json.loads(subprocess.check_output(command)) for _ in range(round_count)]
    return {row: [figures[row] for figures in rounds] for row in rounds[0]}


def format_ratio(workload, figures, names):
    """Format trio_otp's figure relative to the best of `names`. Above 1, trio_otp is better."""
    others = [figures[name] for name in names if name in figures]
    if not others or "trio_otp" not in figures:
        return "n/a"
    figure = figures["trio_otp"]
    return f"{min(others) / figure if workload.measures_memory else figure / max(others):.2f}x"


def compare_libraries(rows, libraries, round_count, baseline_python):
    names = [*libraries, BASELINE] if baseline_python else libraries
    groups = {"best on trio": TRIO_PEERS, "best peer": PEERS, BASELINE: (BASELINE,)}
    groups = {title: group for title, group in groups.items() if set(group) & set(names)}
    elixir_results = measure_elixir(round_count) if "elixir" in libraries else {}
    print_table_header(["Per CPU second", *names, *(f"vs. {title}" for title in groups)])
    for row in rows:
        workload = WORKLOADS[row]
        columns = [
            Column(name, sys.executable, ("peers", name, row))
            for name in libraries
            if name != "elixir"
        ]
        if baseline_python:
            columns.append(Column(BASELINE, baseline_python, ("peers", "trio_otp", row)))
        if workload.measures_memory:
            # A second round would reuse the memory that the first one freed.
            results = measure_in_turn(columns, 1, warm_up=False)
        else:
            results = measure_in_turn(columns, round_count)
        if row in elixir_results:
            results["elixir"] = elixir_results[row]
        select_best = min if workload.measures_memory else max
        figures = {name: select_best(values) for name, values in results.items()}
        print_table_row(
            [
                workload.title,
                *(f"{figures[name]:,.0f}" if name in figures else "n/a" for name in names),
                *(format_ratio(workload, figures, group) for group in groups.values()),
            ]
        )


def make_version_columns(baseline_python, *arguments):
    pythons = {"trio_otp": sys.executable, BASELINE: baseline_python}
    return [Column(name, python, arguments) for name, python in pythons.items() if python]


def run_scaling_benchmarks(rows, sizes, round_count, baseline_python):
    """Print microseconds per operation, with the baseline's in parentheses."""
    print_table_header(["CPU microseconds each", *(f"{size:,}" for size in sizes)])
    for row in rows:
        cells = []
        for size in sizes:
            columns = make_version_columns(baseline_python, "scaling", row, str(size))
            results = measure_in_turn(columns, round_count, warm_up=False)
            cell = f"{min(results['trio_otp']):.2f}"
            cells.append(f"{cell} ({min(results[BASELINE]):.2f})" if BASELINE in results else cell)
        print_table_row([scaling.CASES[row].title, *cells])


def run_load_benchmarks(rows, baseline_python):
    for row in rows:
        columns = make_version_columns(baseline_python, "load", row)
        for name, (summary,) in measure_in_turn(columns, 1, warm_up=False).items():
            print(f"- {summary}{' (baseline)' if name == BASELINE else ''}", flush=True)
