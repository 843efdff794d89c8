"""Step 6: children that are started on demand, and fail independently."""

import station
import trio

import trio_otp as otp


async def main() -> None:
    async with otp.open_supervisor([station.tree]):
        await station.record_reading("kitchen", "20")
        await station.record_reading("cellar", "10")
        try:
            await station.record_reading("cellar", "#?!")
        except otp.ProcessExited:
            print("the cellar crashed")
        print("kitchen", await station.record_reading("kitchen", "22"))
        print("cellar", await station.record_reading("cellar", "12"))
        for info in otp.snapshot():
            print(info.path, "restarts:", info.restarts)


if __name__ == "__main__":
    trio.run(main)
