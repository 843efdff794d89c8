"""The `trio-otp` command."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from math import inf
from pathlib import Path
from typing import NoReturn

from ._application import DEFAULT_SHUTDOWN_TIMEOUT, InvalidTreeError, build_root_spec, run
from ._cli_target import InvalidTargetError, describe_error, load_target
from ._process.spec import ChildSpec
from ._supervisor.options import SupervisorOptions
from ._util.formatting import escape_control_chars
from .observer import ObserverError, open_observer
from .observer._client import fetch_report
from .observer._sockets import find_socket

_EXIT_FAILURE, _EXIT_USAGE, _EXIT_INTERRUPTED = 1, 2, 130
_STDIN_FILENO, _STDOUT_FILENO = 0, 1
_TERMINAL_POLL_INTERVAL_SECONDS = 0.2


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. Every failure ends in `SystemExit`."""
    options = _build_parser().parse_args(arguments)
    try:
        options.command(options)
    except ObserverError as error:
        _exit_with_error(str(error), _EXIT_FAILURE)
    except KeyboardInterrupt:
        raise SystemExit(_EXIT_INTERRUPTED) from None


def _exit_with_error(cause: str, status: int = _EXIT_USAGE) -> NoReturn:
    print(f"trio-otp: {escape_control_chars(cause)}", file=sys.stderr)
    raise SystemExit(status)


def _parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trio-otp", description="Run and inspect supervision trees."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run_parser = commands.add_parser(
        "run",
        help="run a tree until SIGTERM, SIGINT or SIGHUP",
        usage="%(prog)s TARGET [options]",
        description="Run a tree. SIGTERM, SIGINT or SIGHUP stops it in order. "
        "A second SIGTERM or SIGINT kills it.",
    )
    run_parser.set_defaults(command=_run_application)
    add_argument = run_parser.add_argument
    add_argument(
        "target", metavar="TARGET", nargs="?", help="package.module:tree or path/to/file.py:tree"
    )
    add_argument(
        "--shutdown",
        type=_parse_seconds,
        metavar="SECONDS",
        help=f"the shutdown timeout of the whole tree (default: {DEFAULT_SHUTDOWN_TIMEOUT:g})",
    )
    add_argument(
        "--log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error"),
        help="set up logging to standard error",
    )
    add_argument(
        "--observe", nargs="?", const="", metavar="PATH", help="open a socket for tree and top"
    )
    add_argument(
        "--show-state", action="store_true", help="let top show the values in servers' state"
    )
    add_argument(
        "--asyncio", action="store_true", help="host the tree on asyncio, for aio.run_asyncio"
    )
    add_argument("--node", metavar="NAME", help="join a cluster under this name")
    add_argument("--cluster", metavar="URL", help="the cluster's Valkey or Redis server")

    tree_parser = commands.add_parser("tree", help="print a running application's tree")
    tree_parser.set_defaults(command=_print_tree)
    tree_parser.add_argument("--format", choices=("text", "json", "mermaid"), default="text")
    tree_parser.add_argument(
        "--check", action="store_true", help="exit with 1 if it is not healthy"
    )

    top_parser = commands.add_parser("top", help="show a live view of a running application")
    top_parser.set_defaults(command=_run_top)
    top_parser.add_argument(
        "--interval",
        type=_parse_seconds,
        default=1.0,
        metavar="SECONDS",
        help="the refresh interval (default: 1)",
    )
    for viewer_parser in (tree_parser, top_parser):
        viewer_parser.add_argument(
            "path",
            metavar="PATH",
            nargs="?",
            type=Path,
            help="the observer socket (default: the only one in the default directory)",
        )
    return parser


@contextlib.contextmanager
def _require_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        _exit_with_error(f"{feature} requires the {extra} extra: pip install 'trio-otp[{extra}]'")


def _run_application(options: argparse.Namespace) -> None:
    if options.target is None and ":" in (options.observe or ""):
        options.target, options.observe = options.observe, ""  # `run --observe app:tree`
    if options.target is None:
        _exit_with_error("run requires a target, such as package.module:tree")
    within = _build_context_managers(options)
    if options.log_level is not None:
        log_format = "%(asctime)s %(levelname)s %(name)s: %(message)s"
        logging.basicConfig(level=options.log_level.upper(), format=log_format)
    try:
        tree = load_target(options.target)
    except InvalidTargetError as error:
        _exit_with_error(f"cannot run {options.target}: {error}")

    def build_tree() -> ChildSpec[object]:
        try:
            return build_root_spec(tree, {})
        except Exception as error:
            cause = error if isinstance(error, InvalidTreeError) else describe_error(error)
            _exit_with_error(f"cannot run {options.target}: {cause}")

    run_options: SupervisorOptions = (
        {} if options.shutdown is None else {"shutdown": options.shutdown}
    )
    if options.asyncio:
        from . import aio

        aio.run(build_tree, within=within, **run_options)
    else:
        run(build_tree, within=within, **run_options)


def _build_context_managers(
    options: argparse.Namespace,
) -> list[AbstractAsyncContextManager[object]]:
    within: list[AbstractAsyncContextManager[object]] = []
    if options.observe is not None:
        within.append(open_observer(options.observe or None, show_state=options.show_state))
    elif options.show_state:
        _exit_with_error("--show-state requires --observe")
    if (options.node is None) != (options.cluster is None):
        _exit_with_error("--node and --cluster must be given together")
    if options.node is not None:
        with _require_extra("cluster", "--cluster"):
            from .cluster import open_node
        try:
            within.append(open_node(options.node, options.cluster))
        except ValueError as error:
            _exit_with_error(str(error))
    return within


def _print_tree(options: argparse.Namespace) -> None:
    tree = fetch_report(options.path or find_socket()).tree
    if options.format == "json":
        text = json.dumps(tree.to_dict())
    else:
        text = tree.to_mermaid() if options.format == "mermaid" else str(tree)
    _write_output(text)
    if options.check and not tree.healthy:
        raise SystemExit(_EXIT_FAILURE)


def _write_output(text: str) -> None:
    if sys.stdout is None:  # The caller closed it, as with `>&-`, and expects only the status.
        return
    encoding = sys.stdout.encoding
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except OSError as error:
        # The interpreter flushes stdout again at exit, which would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A broken pipe is normal with `| head`.
            _exit_with_error(f"cannot write to standard output: {error.strerror}", _EXIT_FAILURE)


def _run_top(options: argparse.Namespace) -> None:
    with _require_extra("observer", "top"):
        from .observer._top import Top
    if options.interval == inf:
        _exit_with_error("--interval must be finite")
    path = options.path or find_socket()
    report = fetch_report(path)
    if not _has_terminal():
        _exit_with_error("top requires a terminal: use `trio-otp tree` in a script")
    threading.Thread(target=_exit_when_terminal_closes, daemon=True).start()
    app = Top(path, report, options.interval, rediscover=options.path is None)
    app.run()
    if app.return_code:
        raise SystemExit(app.return_code)


def _has_terminal() -> bool:
    return os.isatty(_STDIN_FILENO) and os.isatty(_STDOUT_FILENO)


def _exit_when_terminal_closes() -> None:
    """Exit after a hangup, for which no SIGHUP arrives under `nohup` or in another session."""
    while _has_terminal():
        time.sleep(_TERMINAL_POLL_INTERVAL_SECONDS)
    # Textual's own shutdown writes to the terminal and can block. There is nothing to restore.
    os._exit(_EXIT_FAILURE)
