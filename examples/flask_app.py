"""A Flask application whose worker threads share the state of one server."""

import argparse
import collections
import signal

import flask

import trio_otp as otp
from trio_otp import blocking


class Visits(otp.GenServer):
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()

    @otp.handler
    def record_visit(self, page: str) -> int:
        self.counts[page] += 1
        return self.counts[page]

    def terminate(self, reason: object) -> None:
        print(f"{self.counts.total()} visits")


def create_app(portal: blocking.Portal) -> flask.Flask:
    app = flask.Flask(__name__)
    visits = Visits.ref("visits")

    @app.get("/<any(home, about):page>")
    def show_page(page: str) -> dict[str, int]:
        return {"visits": portal.call(visits, Visits.record_visit, page)}

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then acts as Ctrl-C.
    with blocking.open_supervisor([otp.child(Visits, name="visits")]) as portal:
        create_app(portal).run(port=port)


if __name__ == "__main__":
    main()
