"""Await the samples of a source whose `get` is `async def`."""

import asyncio
import functools
import os
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from .request import ReadRequest


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """Return this process's loop.

    It lasts, since connections and semaphores are bound to the loop that first used them, and it has a
    thread of its own, since the caller's may be running a loop already, as in a notebook.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tn-lightning-async", daemon=True).start()
    return loop


def await_each(get: Callable[[int], Coroutine], request: ReadRequest, layer: int) -> list[Any]:
    """Start `get` for every index before waiting for any."""
    indices = request.indices.tolist()
    seed_for = request.seeding.seeder(layer) if request.seeding else None

    async def one(row: int) -> Any:
        try:
            if seed_for is None:
                return await get(indices[row])
            return await _seed_each_step(get(indices[row]), seed_for, request.positions.item(row))
        except Exception as error:
            error.add_note(f"Raised while reading the source's sample at index {indices[row]}.")
            raise

    async def everything() -> list[Any]:
        tasks = [asyncio.ensure_future(one(row)) for row in range(len(indices))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    future = asyncio.run_coroutine_threadsafe(everything(), _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


@types.coroutine
def _seed_each_step(coroutine: Coroutine, seed_for: Callable[[int], None], position: int) -> Generator:
    """Seed whenever the coroutine resumes, so that the order in which answers arrive changes no draw."""
    resume: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        seed_for(position)
        position += 0x5BD1E995
        try:
            waiting_for = resume(value)
        except StopIteration as finished:
            return finished.value
        try:
            resume, value = coroutine.send, (yield waiting_for)
        except BaseException as error:
            resume, value = coroutine.throw, error
