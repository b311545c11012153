"""From recipe files to a frozen run. Everything that can be checked is, before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from srtslurm.jobs import bundle, doctor, serving, slurm
from srtslurm.jobs.status import Run
from srtslurm.planning.checks import load_points
from srtslurm.planning.records import PlannedPoint
from srtslurm.site.cluster import Cluster


@dataclass(frozen=True)
class Request:
    files: Sequence[str]
    sets: Sequence[str] = ()
    unsets: Sequence[str] = ()
    local: bool = False
    simulate: bool = False
    pack: bool = False
    server: str = ""
    preflight: bool = True
    output: Path | None = None
    tags: str = ""  # separated by commas
    title: str = ""  # these two are for `apply`; see bundle.write
    links: bool = False

    def points(self, cluster: Cluster) -> list[PlannedPoint]:
        server = serving.find(self.server, cluster) if self.server else None
        points = load_points(
            self.files,
            cluster,
            sets=self.sets,
            unsets=self.unsets,
            simulate=self.simulate,
            local=self.local,
            server=server.url if server else "",
        )
        return serving.aim(points, server, self.simulate) if server else points

    def freeze(self, points: list[PlannedPoint], cluster: Cluster) -> Run:
        if not self.local:
            slurm.require()
        pack = self.pack or bool(self.server)
        if self.server:  # two points at once would each measure the other's load too
            cluster = cluster.model_copy(update={"max_queued_jobs": 1})
        doctor.preflight(points, cluster, local=self.local, pack=pack, skip=not (self.preflight and cluster.preflight))
        path = self.output or bundle.default_path(points, cluster)
        tags = [tag.strip() for tag in self.tags.split(",") if tag.strip()]
        return Run(
            bundle.write(
                path, points, cluster, local=self.local, pack=pack, tags=tags, title=self.title, links=self.links
            )
        )
