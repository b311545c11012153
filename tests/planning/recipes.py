"""Small recipes, and the shortest way from one to its plan or its findings."""

import yaml

from srtslurm.planning.checks.review import Review
from srtslurm.recipe.edits import merge, parse_set
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site
from srtslurm.sweep import stream

RECIPE = {
    "schema": 2,
    "name": "demo",
    "model": {"path": "/models/small", "container": "org/engine:v1.2"},
    "resources": {"gpus_per_node": 4},
    "topology": "1p2d",
    "roles": {"prefill": {"gpus": 4}, "decode": {"gpus": 4}},
    "benchmark": {"type": "sa-bench", "isl": 128, "osl": 32, "concurrencies": [4, 8]},
}

SCHEMA_1 = """\
name: old
model: {path: /models/small, container: org/engine:v1.2, precision: fp8}
resources:
  gpu_type: gb200
  gpus_per_node: 4
  prefill_nodes: 1
  prefill_workers: 1
  decode_nodes: 2
  decode_workers: 2
slurm:
  time_limit: "4:00:00"
frontend:
  type: dynamo
backend:
  decode_environment:
    FOO: "1"
  sglang_config:
    prefill:
      tensor-parallel-size: 4
      page-size: 64
    decode:
      tensor-parallel-size: 4
      page-size: 64
      context-length: 4096
      max-running-requests: 64
      cuda-graph-max-bs: 64
benchmark:
  type: sa-bench
  isl: 1024
  osl: 1024
  concurrencies: [4, 8]
"""
# It states the setting whose default has changed since, and so gets no note.
QUIET_SCHEMA_1 = SCHEMA_1 + "dynamo: {request_plane: tcp}\n"


class Planner:
    def __init__(self, folder):
        self.file = folder / "recipe.yaml"

    def review(self, source=None, selector="", sets=(), cluster=None, site=None, **changes):
        """`source` is text or bytes; without it, `changes` are merged over RECIPE."""
        source = yaml.safe_dump(merge(RECIPE, changes), sort_keys=False) if source is None else source
        self.file.write_bytes(source.encode() if isinstance(source, str) else source)
        review = Review(Site(Cluster(**cluster or {}), **site or {}), list(map(parse_set, sets)))
        target = f"{self.file}:{selector}" if selector else self.file
        points = [point.planned for point in stream(review, [target])]
        return points, review.findings

    def points(self, *args, **options):
        points, findings = self.review(*args, **options)
        assert not [str(finding) for finding in findings if finding.level == "error"]
        return points

    def point(self, *args, **options):
        (point,) = self.points(*args, **options)
        return point

    def steps(self, *args, **options):
        return {step.name: step for step in self.point(*args, **options).plan.steps}

    def findings(self, *args, level="error", **options):
        return [str(finding) for finding in self.review(*args, **options)[1] if finding.level == level]


def flag(step, name):
    return step.argv[step.argv.index(name) + 1]
