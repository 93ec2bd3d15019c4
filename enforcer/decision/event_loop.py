"""Held requests on an event loop: awaiting one, and keeping time for all."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVar

from enforcer.decision.holds import TICK_SECONDS, Holds, Waiting

T = TypeVar("T")

BEAT: ContextVar[Callable[[], Awaitable[object]]] = ContextVar("beat")
"""A transport sets this for its task. It tells the caller to go on waiting, or raises if the caller has gone."""
_BEAT_SECONDS = 1


async def awaited(begun: T | Waiting[T]) -> T:
    if not isinstance(begun, Waiting):
        return begun
    ended = asyncio.Event()
    begun.add_done_callback(lambda _: ended.set())
    try:
        while not begun.done():
            if beat := BEAT.get(None):
                await beat()
            timer = asyncio.get_running_loop().call_later(_BEAT_SECONDS, ended.set)
            await ended.wait()
            ended.clear()
            timer.cancel()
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
