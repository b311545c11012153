"""Applies a recipe's `profiling` to the chosen roles' workers."""

from dataclasses import dataclass, replace
from typing import Any

from srtslurm.engines.base import Pool, Profile, ServerProcess
from srtslurm.engines.dynamo import Dynamo
from srtslurm.planning.context import Context
from srtslurm.planning.roles import SizedRole
from srtslurm.recipe.sections import ProfiledRole, Profiling
from srtslurm.rundir import tokens

_SETUP = 'mkdir -p "$0"; export PROFILED_RANK=${SLURM_PROCID:-${OMPI_COMM_WORLD_RANK:-0}}'
# nsys exits when --duration is up, which would end the step. The worker inherits the pipe, so cat waits for it.
_OUTLIVE_NSYS = 'set -o pipefail; trap : TERM; "$@" {held}>&1 >&2 | cat'


@dataclass(frozen=True)
class Profiler:
    settings: Profiling
    chosen: ProfiledRole
    profile: Profile
    folder: str

    def configure(self, pool: Pool) -> Pool:
        return replace(pool, args=pool.args | self.profile.args)

    def attach(self, processes: list[ServerProcess], dynamo: Dynamo | None) -> list[dict[str, Any]]:
        """Wraps the chosen processes, and returns the requests that start their recording."""
        calls, env = [], self.profile.env
        ranks: dict[int, int] = {}
        for process in processes:
            index = process.worker.index if process.worker else 0
            rank = ranks[index] = ranks.get(index, -1) + 1
            selected = self.chosen.capture_scope == "selected"
            if selected and index != self.chosen.worker_index:
                continue
            process.env |= env
            name, run = f"worker{index}-{rank}", 'exec "$@"'
            if self.settings.type != "torch" and (not selected or rank == self.chosen.worker_rank):
                process.argv[:0] = self._nsys(f"{self.folder}/{name}-%q{{PROFILED_RANK}}", bool(dynamo))
                run = _OUTLIVE_NSYS
            # Where a variable names one trace file, the ranks would write over each other.
            own = [f'{key}="$0/{name}-$PROFILED_RANK.json"' for key, path in env.items() if path.endswith(".json")]
            process.argv[:0] = ["bash", "-ec", "; ".join([_SETUP, *own, run]), self.folder]
            if process.leads and self.profile.start is not None:
                route = f"{process.system}{dynamo.profile_route}" if dynamo else f"{process.http}/start_profile"
                calls.append({"url": f"http://{tokens.ip(process.nodes[0])}:{route}", "body": self.profile.start})
        return calls

    def _nsys(self, output: str, under_dynamo: bool) -> list[str]:
        settings = self.settings
        argv = ["nsys", "profile", f"--trace={settings.nsys_trace}", "--cuda-graph-trace=node", "--kill=none"]
        if settings.type == "nsys-time":
            argv += [f"--delay={settings.delay_secs}", f"--duration={settings.duration_secs}"]
        else:
            argv += ["--capture-range=cudaProfilerApi", f"--capture-range-end={settings.capture_range_end}"]
        if under_dynamo if settings.trace_fork_before_exec is None else settings.trace_fork_before_exec:
            argv.append("--trace-fork-before-exec=true")
        return [*argv, *settings.extra_nsys_args, "--force-overwrite=true", f"--output={output}"]


def profiler_for(context: Context, role: SizedRole) -> Profiler | None:
    settings, folder = context.recipe.profiling, f"{tokens.LOGS}/profiles/{role.name}"
    if settings.type == "none" or context.site.simulate or (settings.by_role and role.name not in settings.by_role):
        return None
    chosen = settings.by_role.get(role.name, ProfiledRole.default())
    if settings.type == "nsys-time":
        return Profiler(settings, chosen, Profile(), folder)
    profile = role.engine.profile(settings.type, chosen.start_step, chosen.stop_step - chosen.start_step, folder)
    return Profiler(settings, chosen, profile, folder)
