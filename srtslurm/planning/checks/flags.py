"""Slips in a role's `args`. These pass through to the engine, which would refuse them only once the job runs."""

import difflib
import functools
from collections.abc import Iterator

from srtslurm.engines import ENGINES
from srtslurm.errors import Problem
from srtslurm.planning.roles import SizedRole, within_args
from srtslurm.recipe.model import ROLES

_OUR_KEYS = {"args", "env", "extra-args", "gpus", "kv-events", "nodes", "workers", "aggregated", *ROLES}
_MEANINGS = {
    name.replace("_", "-"): meaning for engine in ENGINES.values() for meaning, name in engine.vocabulary.items()
}


def review(role: SizedRole) -> list[Problem]:
    problems = list(_names(role.engine.type, tuple(role.args)))
    for name in role.engine.vocabulary.values():
        if isinstance(role.args.get(name), list):
            problems.append(Problem(name, f"{name} is a list, not one value", "choose one", is_list=True))
    for name, value in role.args.items():
        if type(value) is str and value.lower() in ("true", "false"):
            problems.append(Problem(name, f"{name} is text, not a switch", "remove the quotes", "warning"))
    return within_args(role.name, problems)


@functools.lru_cache(maxsize=256)
def _names(engine: str, names: tuple[str, ...]) -> tuple[Problem, ...]:
    return tuple(problem for name in names for problem in _name(engine, name))


def _name(engine: str, name: str) -> Iterator[Problem]:
    own, plain = ENGINES[engine].vocabulary, name.replace("_", "-")
    if plain in _OUR_KEYS:
        yield Problem(name, f"{name} is not a flag of the engine", "indent it less, so that it is outside the flags")
    elif " " in name:
        yield Problem(name, f"{name.split()[0]} is run together with its value", "write flag: value")
    elif own and name not in own.values():
        alike = [known for known in own.values() if known[:2] == name[:2] and abs(len(known) - len(name)) < 2]
        meant = (
            [own[_MEANINGS[plain]]] if plain in _MEANINGS else alike and difflib.get_close_matches(name, alike, 1, 0.9)
        )
        if meant:
            yield Problem(name, f"{engine} is not known to have {name}", f"did you mean {meant[0]}?", "warning")
