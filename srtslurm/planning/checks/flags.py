"""Slips in a role's `args`. These pass through to the engine, which would refuse them only once the job runs."""

import difflib
import functools

from srtslurm.engines import ENGINES
from srtslurm.errors import Problem
from srtslurm.planning.roles import SizedRole, within_args
from srtslurm.recipe.model import ROLES

_OUR_KEYS = {"args", "env", "extra-args", "gpus", "kv-events", "nodes", "workers", "aggregated", *ROLES}


def review(role: SizedRole) -> list[Problem]:
    problems = [problem for name in role.args if (problem := _name_problem(role.engine.type, name))]
    for name in role.engine.flag_names.tuned.values():
        if isinstance(role.args.get(name), list):
            problems.append(Problem(name, f"{name} is a list, not one value", "choose one", is_list=True))
    for name, value in role.args.items():
        if type(value) is str and value.lower() in ("true", "false"):
            problems.append(Problem(name, f"{name} is text, not a switch", "remove the quotes", "warning"))
    return within_args(role.name, problems)


@functools.lru_cache(maxsize=4096)
def _name_problem(engine: str, name: str) -> Problem | None:
    plain = name.replace("_", "-")
    if plain in _OUR_KEYS:
        return Problem(name, f"{name} is not a flag of the engine", "indent it less, so that it is outside the flags")
    if " " in name:
        return Problem(name, f"{name.split()[0]} is run together with its value", "write flag: value")
    if meant := _meant(ENGINES[engine].flag_names.tuned, name):
        return Problem(name, f"{engine} is not known to have {name}", f"did you mean {meant}?", "warning")
    return None


def _meant(own: dict[str, str], name: str) -> str | None:
    """The engine's own flag, if this is a misspelling of it or another engine's name for it."""
    if name in own.values():
        return None
    for other in ENGINES.values():
        for meaning, theirs in other.flag_names.tuned.items():
            if theirs.replace("_", "-") == name.replace("_", "-"):
                return own.get(meaning)
    alike = [known for known in own.values() if known[:2] == name[:2] and abs(len(known) - len(name)) < 2]
    return next(iter(difflib.get_close_matches(name, alike, 1, 0.9)), None)
