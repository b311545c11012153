"""Puts the rows of a run that has grown where the newest version of its sweep has them."""

from collections import defaultdict
from dataclasses import replace

from srtslurm.results.files import Row, RowGroup
from srtslurm.rundir.runs import StoredRun

Place = tuple[str, str]  # a point's folder, and the id of a measurement that it holds


class ListedSweep:
    """Without a listing, and for points that were added after it, rows stay as their own points label them."""

    def __init__(self, run: StoredRun, with_replaced: bool) -> None:
        newest = run.listing_batch()
        self._with_replaced = with_replaced
        self._entries = newest.listing if newest else []
        earlier = run.batches[: newest.number] if newest else []
        self._governed = {name for batch in earlier for name in batch.point_names()}
        self._entries_at: defaultdict[Place, list[int]] = defaultdict(list)
        for number, entry in enumerate(self._entries):
            for measurement_id, holder in entry.measurements.items():
                self._entries_at[holder, measurement_id].append(number)
        self._labels: defaultdict[int, list[Row]] = defaultdict(list)  # the late ones of each entry's groups
        self._accuracy: dict[str, Row] = {}  # by point

    def place(self, point: str, group: RowGroup, planned_ids: list[str | None]) -> list[RowGroup]:
        """Split a point's group among the entries that list its rows, which `planned_ids` identify in turn."""
        if point not in self._governed:
            return [group]
        self._accuracy[point] = {name: value for name, value in group.labels.items() if name.startswith("accuracy")}
        listed = defaultdict(list)
        replaced = []
        for row, planned_id in zip(group.rows, planned_ids, strict=True):
            for number in self._listing(point, planned_id, row):
                listed[number].append(row)
            if self._with_replaced and "result_file" in row and (point, planned_id) not in self._entries_at:
                replaced.append(row)
        groups = [self._as_entry(number, group, rows) for number, rows in listed.items()]
        if replaced:
            groups.append(replace(group, labels=group.labels | {"replaced": True}, rows=replaced))
        return groups

    def _listing(self, point: str, planned_id: str | None, row: Row) -> list[int]:
        if planned_id is not None:
            return self._entries_at.get((point, planned_id), [])
        # The point has no row but this one, which matters only while it has a failure or a wait to tell of.
        if row["status"] == "ok":
            return []
        return [number for number, entry in enumerate(self._entries) if point in entry.measurements.values()]

    def _as_entry(self, number: int, group: RowGroup, rows: list[Row]) -> RowGroup:
        entry = self._entries[number]
        labels = group.labels | {"name": entry.name, "group": entry.group, "zip_index": entry.zip_index}
        listed = replace(group, labels=labels, rows=rows, swept=entry.settings, late_labels={})
        self._labels[number].append(listed.late_labels)
        return listed

    def share_accuracy(self) -> None:
        """Once all points are placed, give each entry's rows the scores of every point that holds a part of it."""
        for number, all_labels in self._labels.items():
            for holder in dict.fromkeys(self._entries[number].measurements.values()):
                for name, value in self._accuracy.get(holder, {}).items():
                    for labels in all_labels:
                        if labels.get(name) is None:
                            labels[name] = value
