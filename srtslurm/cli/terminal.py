"""Writing to the terminal: data goes to standard output, and messages to standard error."""

import contextlib
import os
import sys


def print_message(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone, and the clean-up must go on
        print(text, file=sys.stderr, flush=True)


def print_data(text: str) -> None:
    """Print a line, and carry on if nobody reads it: `| head` must not stop a submission half way."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
