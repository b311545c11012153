"""The facts in an engine's start-up log."""

import os
import re
from pathlib import Path

from srtslurm.errors import UserError


def read_engine_log(path: str | os.PathLike[str]) -> dict[str, float]:
    """The facts in any engine's start-up log, such as {"kv_cache_tokens": 1854204, "max_concurrency": 7.07}."""
    from srtslurm.engines import ENGINES  # brings in pydantic, which loading results does not need

    patterns = [
        (name, re.compile(text, re.M))
        for engine in ENGINES.values()
        for name, text in engine.log_facts.items()
        if not name.startswith("logged_")  # those only let the supervisor check the plan
    ]
    facts: dict[str, float] = {}
    try:
        with Path(path).open(encoding="utf-8", errors="replace") as log:
            while text := log.read(1 << 20) + log.readline():
                for name, pattern in patterns:
                    for found in pattern.finditer(text):
                        facts[name] = max(_number(found[1]), facts.get(name, 0))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    return facts


def _number(text: str) -> float:
    digits = text.replace(",", "")
    return int(digits) if digits.isdigit() else float(digits)
