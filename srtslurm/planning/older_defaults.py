"""Defaults that srt-slurm changed while schema 1 was in use, so that a recipe may have been published with others."""

from collections.abc import Iterator

from srtslurm.errors import Problem
from srtslurm.planning.context import Context


def review(context: Context) -> Iterator[Problem]:
    """For a recipe of schema 1."""
    if context.site.server or not context.serving.dynamo:
        return
    if "request_plane" not in context.recipe.dynamo.model_fields_set:
        cause = "requests will travel over TCP; until July 2026 srt-slurm sent them through NATS"
        fix = "state tcp, or nats to repeat a result from before then"
        yield Problem("dynamo.request_plane", cause, fix, "note")
    for role in context.roles:
        yield from role.engine.changed_defaults(role.shape)
