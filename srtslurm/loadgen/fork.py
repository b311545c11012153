"""Calls in child processes. They inherit all that is prepared, import nothing again, and never outlive the caller."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from srtslurm.errors import UserError

POLL_S = 0.1

T = TypeVar("T")


def in_children(calls: Sequence[Callable[[], T]], poll: Callable[[], None] = lambda: None) -> list[T]:
    """Return the calls' results, in any order. `poll` is called meanwhile, and once more at the end."""
    context = multiprocessing.get_context("fork")
    children = []
    results = []
    pipes: list[Any] = []
    try:
        for call in calls:
            reader, writer = context.Pipe(duplex=False)
            children.append(context.Process(target=_answer, args=(call, reader, writer), daemon=True))
            children[-1].start()
            writer.close()
            pipes.append(reader)
        while pipes:
            for pipe in wait(pipes, POLL_S):
                with pipes.pop(pipes.index(pipe)) as reader:
                    result = reader.recv()
                if isinstance(result, UserError):
                    raise result
                results.append(result)
            poll()
    except EOFError:
        raise UserError("a process of the load generator was killed, or failed as shown above") from None
    finally:
        for child in children:
            if child.pid:
                child.kill()
                child.join()
    return results


def _answer(call: Callable[[], object], reader: Connection, writer: Connection) -> None:
    reader.close()  # or, were the parent killed, this process would wait for ever to be read
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent gets these too, and ends its children
    try:
        writer.send(call())
    except UserError as error:
        writer.send(error)
