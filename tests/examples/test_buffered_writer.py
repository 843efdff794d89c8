"""SIGTERM under load: every accepted row is stored, or the exit status and the log report it."""

import re
from pathlib import Path

from ..helpers.subprocesses import start_python

SERVICE = Path(__file__).with_name("buffered_writer_service.py")
LONG_SHUTDOWN_SECONDS = 20


def start_outage(service, directory):
    service.wait_for_line("under load")
    (directory / "outage").touch()
    service.wait_for_line("store unavailable")  # The insert crashed the store.
    service.wait_for_line("store unavailable")  # A restart failed, so it is in backoff.


def send_sigterm(service):
    """Return the number of rows that the writer's mailbox accepted."""
    service.send_signal()
    return int(service.wait_for_match(r"^accepted (\d+)")[1])


def read_stored_rows(directory):
    return [int(line) for line in (directory / "rows").read_text().splitlines()]


def test_sigterm_without_outage_stores_every_row(tmp_path):
    with start_python(SERVICE, tmp_path, LONG_SHUTDOWN_SECONDS) as service:
        service.wait_for_line("under load")
        accepted_count = send_sigterm(service)
        result = service.wait_for_exit()
    assert read_stored_rows(tmp_path) == list(range(accepted_count))
    assert (result.returncode, result.stderr) == (0, "")


def test_outage_that_ends_during_shutdown_loses_no_row(tmp_path):
    with start_python(SERVICE, tmp_path, LONG_SHUTDOWN_SECONDS) as service:
        start_outage(service, tmp_path)
        accepted_count = send_sigterm(service)
        assert len(read_stored_rows(tmp_path)) < accepted_count
        service.wait_for_line("store unavailable")  # Restarts continue during the shutdown.
        (tmp_path / "outage").unlink()
        result = service.wait_for_exit()
    assert read_stored_rows(tmp_path) == list(range(accepted_count))
    assert "MessagesDropped root/writer" not in result.stderr


def test_outage_that_outlasts_shutdown_gives_status_1_and_logs_loss(tmp_path):
    with start_python(SERVICE, tmp_path, 0.5) as service:
        start_outage(service, tmp_path)
        accepted_count = send_sigterm(service)
        result = service.wait_for_exit()
    stored_rows = read_stored_rows(tmp_path)
    assert stored_rows == list(range(len(stored_rows)))

    unflushed_count = int(re.search(r"^unflushed (\d+)", service.stdout, re.MULTILINE)[1])
    drop_counts = re.findall(r"^dropped (\d+) .*add_row", service.stdout, re.MULTILINE)
    assert drop_counts
    assert len(stored_rows) + unflushed_count + sum(map(int, drop_counts)) == accepted_count

    assert result.returncode == 1
    records = re.findall(r"^MessagesDropped root/writer: (.*)", result.stderr, re.MULTILINE)
    for count, record in zip(drop_counts, records, strict=True):
        assert re.search(rf"\b{count}\b", record)
        assert "add_row" in record
