"""The runner's HTTP interface."""

import re
from dataclasses import asdict

import hypercorn.trio
import trio
from quart import request
from quart.typing import ResponseReturnValue
from quart_trio import QuartTrio

import trio_otp as otp

from .store import BacklogFull, Store, store

# No slash and no leading dot, so a name cannot refer outside the directory.
FILE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)

app = QuartTrio(__name__)
app.config["MAX_CONTENT_LENGTH"] = 1024


@app.post("/jobs")
async def submit_job() -> ResponseReturnValue:
    match await request.get_json(silent=True):
        case {"file": str(file)} if FILE_NAME.fullmatch(file):
            return asdict(await store.call(Store.submit_job, file)), 202
        case _:
            return {"error": 'send JSON like {"file": "name.txt"}, with a plain file name'}, 400


@app.get(f"/jobs/<int(max={2**63 - 1}):id>")  # SQLite has no larger integer.
async def get_job(id: int) -> ResponseReturnValue:
    job = await store.call(Store.get_job, id)
    return asdict(job) if job else ({"error": "no such job"}, 404)


@app.errorhandler(BacklogFull)
async def handle_backlog_full(error: BacklogFull) -> ResponseReturnValue:
    return {"error": str(error)}, 429, {"Retry-After": "1"}


@app.errorhandler(otp.OtpError)
async def handle_store_error(error: otp.OtpError) -> ResponseReturnValue:
    return {"error": "the store is unavailable"}, 503, {"Retry-After": "1"}


async def serve_http(port: int, task_status: trio.TaskStatus[list[str]]) -> None:
    config = hypercorn.Config()
    config.bind = [f"127.0.0.1:{port}"]
    config.graceful_timeout = 1  # An idle keep-alive connection delays a stop for this long.
    await hypercorn.trio.serve(
        app, config, shutdown_trigger=otp.stop_requested, task_status=task_status
    )
