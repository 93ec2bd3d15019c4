"""Work that waits, on an event loop: awaiting it, and keeping time for the held requests."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from enforcer.decision.holds import TICK_SECONDS, Holds, Resumable, Waiting, begin

T = TypeVar("T")

BEAT: ContextVar[Callable[[bool], Awaitable[object]]] = ContextVar("beat")
"""A transport sets this for its task. It tells the caller to go on waiting.

It is given whether the request is held, and then raises if the caller has gone. Other work goes on without its caller,
since it may be the outcome of something that has happened.
"""
_BEAT_SECONDS = 1


async def _beat_until(waiting: Waiting[Any], is_over: Callable[[], object]) -> None:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    waiting.add_done_callback(lambda _: woken.set())
    waiting.watch(lambda: woken.set() if waiting.hold else None)
    while not is_over():
        timer = loop.call_later(_BEAT_SECONDS, woken.set)
        await woken.wait()
        woken.clear()
        timer.cancel()
        if not is_over() and (beat := BEAT.get(None)):
            await beat(waiting.hold is not None)


async def until_held(waiting: Waiting[Any]) -> None:
    """Or until it is done."""
    await _beat_until(waiting, lambda: waiting.done() or waiting.hold)


async def completed(steps: Resumable[T]) -> T:
    return await awaited(begin(steps))


async def awaited(begun: T | Waiting[T]) -> T:
    if not isinstance(begun, Waiting):
        return begun
    try:
        await _beat_until(begun, begun.done)
        return begun.result()
    finally:
        begun.cancel()


async def keep_time(holds: Holds, failed: Callable[[Exception], object]) -> None:
    arrived = asyncio.Event()
    holds.on_arrival(arrived.set)
    while await arrived.wait():
        while holds.waiting:
            await asyncio.sleep(TICK_SECONDS)
            try:
                holds.tick()
            except Exception as error:
                failed(error)
        arrived.clear()
