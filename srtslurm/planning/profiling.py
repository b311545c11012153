"""Applies a recipe's `profiling` to the chosen roles' workers."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from srtslurm.engines.base import Pool, Profile, ServerProcess
from srtslurm.engines.dynamo import Dynamo
from srtslurm.planning.context import Context
from srtslurm.planning.roles import SizedRole
from srtslurm.recipe.sections import ProfiledRole, Profiling
from srtslurm.rundir import tokens

_SETUP = 'mkdir -p "$0"; export PROFILED_RANK=${SLURM_PROCID:-${OMPI_COMM_WORLD_RANK:-0}}'
_SAVED = "the profiler has nothing more to save"

# A signal makes nsys drop its report, so the supervisor first sends a line, and waits for the answer. mpirun hands
# that line to one rank only, which tells the others through a file. A report may already be under way by then.
_SAVE_ON_REQUEST = f"""\
export PROFILED_SESSION=srtslurm-$$-$RANDOM
save() {{
    rm -f "$stop"
    until [ -e "$stop" ]; do
        kill -0 $$ 2>/dev/null || return 0
        if read -rt 1; then touch "$stop"; else sleep 0.2; fi
    done
    nsys stop --session="$PROFILED_SESSION" || true
    while nsys sessions list 2>/dev/null | grep -q "Generation.* $PROFILED_SESSION"; do sleep 1; done
    echo "{_SAVED}"
}}
exec {{requests}}<&0 </dev/null
save <&$requests &"""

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
        calls = []
        selected = self.chosen.capture_scope == "selected"
        ranks: Counter[int] = Counter()
        for process in processes:
            index = process.worker.index
            rank = ranks[index]
            ranks[index] += 1
            if selected and index != self.chosen.worker_index:
                continue
            under_nsys = self.settings.type != "torch" and (not selected or rank == self.chosen.worker_rank)
            self._wrap(process, f"worker{index}-{rank}", under_nsys, bool(dynamo))
            if process.leads and self.profile.start is not None:
                route = f"{process.system}{dynamo.profile_route}" if dynamo else f"{process.http}/start_profile"
                calls.append({"url": f"http://{tokens.ip(process.nodes[0])}:{route}", "body": self.profile.start})
        return calls

    def _wrap(self, process: ServerProcess, name: str, under_nsys: bool, under_dynamo: bool) -> None:
        process.env |= self.profile.env
        script = [_SETUP]
        for variable in self.profile.rank_file_variables:
            script.append(f'export {variable}="$0/{name}-$PROFILED_RANK.json"')
        if under_nsys:
            process.argv = self._nsys(f"{self.folder}/{name}-%q{{PROFILED_RANK}}", under_dynamo) + process.argv
            process.drained = f"{_SAVED}$"
            script += [f'stop="$0/.{name}.stop"', _SAVE_ON_REQUEST, _OUTLIVE_NSYS]
        else:
            script.append('exec "$@"')
        process.argv = ["bash", "-ec", "\n".join(script), self.folder, *process.argv]

    def _nsys(self, output: str, under_dynamo: bool) -> list[str]:
        settings = self.settings
        argv = ["nsys", "profile", f"--trace={settings.nsys_trace}", "--cuda-graph-trace=node", "--kill=none"]
        if settings.type == "nsys-time":
            argv += [f"--delay={settings.delay_secs}", f"--duration={settings.duration_secs}"]
        else:
            argv += ["--capture-range=cudaProfilerApi", f"--capture-range-end={settings.capture_range_end}"]
        if settings.trace_fork_before_exec or (settings.trace_fork_before_exec is None and under_dynamo):
            argv.append("--trace-fork-before-exec=true")
        return [
            *argv,
            *settings.extra_nsys_args,
            "--session-new=%q{PROFILED_SESSION}",
            "--force-overwrite=true",
            f"--output={output}",
        ]


def profiler_for(context: Context, role: SizedRole) -> Profiler | None:
    settings = context.recipe.profiling
    if settings.type == "none" or context.site.simulate:
        return None
    if settings.by_role and role.name not in settings.by_role:
        return None
    folder = f"{tokens.LOGS}/profiles/{role.name}"
    chosen = settings.by_role.get(role.name, ProfiledRole.default())
    if settings.type == "nsys-time":
        return Profiler(settings, chosen, Profile(), folder)
    profile = role.engine.profile(settings.type, chosen.start_step, chosen.stop_step - chosen.start_step, folder)
    return Profiler(settings, chosen, profile, folder)
