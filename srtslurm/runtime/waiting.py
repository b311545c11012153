"""Two ways of waiting that asyncio lacks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any


async def forever() -> None:
    await asyncio.get_running_loop().create_future()


async def race(*contenders: Awaitable[Any]) -> None:
    """Wait until the first ends, raising what it does. The others are cancelled, and have ended too on return."""
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        # Before Python 3.12, wait_for swallows a cancellation that arrives just as its result does.
        while pending := [task for task in tasks if task.cancel()]:
            await asyncio.wait(pending, timeout=0.1)
    errors = [task.exception() for task in tasks if task in done]
    for error in filter(None, errors):
        raise error
