"""A column for every setting that a sweep varies, or in which rows differ across files, batches and runs."""

from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from srtslurm.results.columns import uniform
from srtslurm.results.files import Row, RowGroup
from srtslurm.rundir.facts import LoadFacts

# The column of such a setting's name already holds it.
_SAME_NAME = {"isl", "osl", "name", "image", "precision", "gpu_type", "acceptance_length"}
# Columns such as `image` and `decode_workers` tell these, so they get one of their own only if they are swept.
_TOLD_BY_LABELS = {
    *("model.container", "model.precision", "resources.gpu_type", "resources.gpus_per_node"),
    *("engine.type", "frontend.type", "type", "prefix_ratio", "prefix_ratios"),
    *(f"{role}.{count}" for role in ("prefill", "decode", "agg") for count in ("workers", "nodes")),
}


@dataclass(frozen=True, slots=True)
class _GroupSettings:
    swept: Row
    changes: Row | None  # to the first deployment; None where the deployment is not known
    load: LoadFacts | None


class SettingsTable:
    """Holds each deployment as its changes to the first, since a large sweep's are nearly all alike."""

    def __init__(self) -> None:
        self._first: Row = {}
        self._groups: list[_GroupSettings] = []
        self._loads: dict[str, LoadFacts] = {}

    def add(self, group: RowGroup) -> None:
        load = group.load and self._loads.setdefault(group.load.id, group.load)
        self._groups.append(_GroupSettings(group.swept, self._changes(group.deployment), load))

    def _changes(self, deployment: Row) -> Row | None:
        if not deployment:
            return None
        first = self._first = self._first or deployment
        changes = {name: value for name, value in deployment.items() if first.get(name) != value}
        return changes | {name: None for name in first.keys() - deployment.keys() if first[name] is not None}

    def columns(self, taken: set[str]) -> pd.DataFrame:
        """A row for each group. A setting whose name is taken gets the prefix `setting.`."""
        columns = {}
        for name, spellings in self._varied().items():
            if name not in _SAME_NAME:
                values = pd.Series([self._value(group, spellings) for group in self._groups], dtype=object)
                columns[f"setting.{name}" if name in taken else name] = uniform(values)
        return pd.DataFrame(columns, index=range(len(self._groups)))

    def shared(self) -> Row:
        """The settings that every deployment has, and those that every load has."""
        changed = self._changed_in_deployments()
        shared = {name: value for name, value in self._first.items() if name not in changed}
        loads = [load.settings for load in self._loads.values()]
        for name, value in loads[0].items() if loads else ():
            if all(load.get(name) == value for load in loads):
                shared[f"benchmark.{name}"] = value
        return {name: value for name, value in shared.items() if value is not None}

    def _varied(self) -> dict[str, list[str]]:
        """Each column's name, to the ways in which its setting is spelt: engines take `-` and `_` alike."""
        swept = {str(name): None for group in self._groups for name in group.swept}
        differing = sorted((self._changed_in_deployments() | self._changed_in_loads()) - _TOLD_BY_LABELS)
        spellings = defaultdict(list)
        for name in dict.fromkeys([*swept, *differing]):
            spellings[name.replace("_", "-")].append(name)
        return {names[0]: names for names in spellings.values()}

    def _changed_in_deployments(self) -> set[str]:
        return {name for group in self._groups for name in group.changes or ()}

    def _changed_in_loads(self) -> set[str]:
        """Loads of different types differ in nearly everything, so each is held against its own type's first."""
        firsts: dict[str, Row] = {}
        changed = set()
        for load in self._loads.values():
            first = firsts.setdefault(load.benchmark, load.settings)
            changed |= {name for name in first | load.settings if first.get(name) != load.settings.get(name)}
        return changed

    def _value(self, group: _GroupSettings, spellings: list[str]) -> object:
        for name in spellings:
            value = group.swept.get(name)
            if value is None and group.changes is not None:
                value = group.changes.get(name, self._first.get(name))
            if value is None and group.load:
                value = group.load.settings.get(name)
            if value is not None:
                return value
        return None
