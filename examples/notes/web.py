"""The routes and the tree. Run it with `uvicorn examples.notes.web:app`."""

import os
from typing import Annotated

import asyncpg
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

import trio_otp as otp
from trio_otp import aio

from .database import Database


def make_children() -> list[otp.ChildLike]:
    max_attempts = int(os.environ.get("DATABASE_MAX_ATTEMPTS", "60"))
    backoff = otp.Backoff(maximum=1, reset_after=5, max_attempts=max_attempts)
    return [otp.child(Database, os.environ["DATABASE_URL"], name="database", backoff=backoff)]


app = FastAPI(lifespan=aio.lifespan(make_children))
database = Database.ref("database")


@app.post("/notes", status_code=201)
async def add_note(text: Annotated[str, Body(embed=True, max_length=10_000)]) -> dict[str, int]:
    return {"id": await database.call(Database.add_note, text, wait_for_restart=True)}


@app.get("/notes/{note_id}")
async def get_note(note_id: int) -> dict[str, str]:
    text = await database.call(Database.get_note, note_id, wait_for_restart=True)
    if text is None:
        raise HTTPException(404, f"there is no note with id {note_id}")
    return {"text": text}


@app.get("/health")
async def get_health() -> JSONResponse:
    is_healthy = otp.snapshot().healthy
    return JSONResponse({"healthy": is_healthy}, 200 if is_healthy else 503)


@app.exception_handler(otp.OtpError)
async def report_unavailable(request: Request, error: otp.OtpError) -> JSONResponse:
    return JSONResponse({"detail": "the database is unavailable", "begun": error.begun}, 503)


@app.exception_handler(asyncpg.DataError)
async def report_invalid_value(request: Request, error: asyncpg.DataError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)
