"""A FastAPI application on hypercorn's trio worker, which is the last child of the tree."""

import argparse
from typing import Any

import hypercorn
import hypercorn.trio
import trio
from fastapi import FastAPI

import trio_otp as otp

app = FastAPI()


class Divider(otp.GenServer):
    @otp.handler(concurrent=True)
    async def divide(self, dividend: float, divisor: float) -> float:
        print(f"dividing {dividend:g} by {divisor:g}")
        await trio.sleep(0.3)  # Represents I/O.
        return dividend / divisor


@app.get("/divide")
async def divide(dividend: float, divisor: float) -> float:
    return await Divider.ref("divider").call(Divider.divide, dividend, divisor)


async def serve_http(port: int, task_status: trio.TaskStatus[Any]) -> None:
    await hypercorn.trio.serve(
        app,  # type: ignore[arg-type]
        hypercorn.Config.from_mapping(bind=f"127.0.0.1:{port}"),
        shutdown_trigger=otp.stop_requested,
        task_status=task_status,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    web = otp.child(serve_http, parser.parse_args().port, graceful=True)
    otp.run([otp.child(Divider, name="divider"), web], max_restarts=1)
