"""The cluster file, srtslurm.yaml: what belongs to a site rather than to a recipe."""

from typing import Literal

from pydantic import Field, PositiveFloat, field_validator

from srtslurm.errors import did_you_mean
from srtslurm.fields import Count, Model, Options, TimeLimit, Words
from srtslurm.recipe.sections import HealthCheck, HostSetup
from srtslurm.site.hardware import Hardware

_BINARIES = ("etcd", "nats-server", "nginx")


class Cluster(Model):
    cluster: str = Field("", description="A label.")
    default_account: str = Field("", description="Slurm account, unless the recipe names one.")
    default_partition: str = Field("", description="Slurm partition, unless the recipe names one.")
    default_time_limit: TimeLimit = Field(3600, description="Time limit, unless the recipe gives one.")
    default_gpu_type: str = Field("", description="GPU type, unless the recipe names one.")
    gpus_per_node: Count | None = Field(None, le=1024, description="GPUs in a node, unless the recipe says.")
    network_interface: str = Field("", description="The interface whose address the nodes use for each other.")
    visible_devices_env: str = Field("", description="The variable that masks GPUs; by default the vendor's own.")
    use_gpus_per_node_directive: bool = Field(True, description="Ask sbatch for `--gpus-per-node`.")
    use_segment_sbatch_directive: bool | None = Field(
        None, description="Ask for `--segment`; by default where the cluster has blocks."
    )
    use_exclusive_sbatch_directive: bool | None = Field(
        None, description="Ask for `--exclusive`; by default unless the directives ask for a number of CPUs."
    )
    use_het_jobs: bool = Field(False, description="Give prefill and decode a job component each.")
    default_sbatch_directives: Options = Field(
        default_factory=dict, description="More sbatch options; the recipe's win, key by key."
    )
    default_health_check: HealthCheck | None = Field(None, description="For recipes without `health_check`.")
    default_host_setup: HostSetup | None = Field(None, description="For recipes without `host_setup`.")
    default_mounts: Options = Field(
        default_factory=dict, description="Host path to container path, for every job. `$VARS` expand."
    )
    default_bash_preamble: str = Field("", description="Shell to run in each container ahead of its command.")
    nginx_raise_ulimit: bool = Field(False, description="Let nginx open a million files.")
    model_paths: Options = Field(default_factory=dict, description="Aliases for `model.path`.")
    containers: Options = Field(default_factory=dict, description="Aliases for images.")
    srtctl_root: str = Field("", description="A folder whose `configs/` is mounted at /configs.")
    output_dir: str = Field("", description="Where runs go; by default `outputs/`.")
    cache_dir: str = Field(
        "", description="Where images, models and kernels are kept; by default `.srtslurm-cache` beside the runs."
    )
    cache_limit_gb: PositiveFloat = Field(2000, description="Beyond this size, the cache drops its oldest entries.")
    fetch_sbatch_directives: Options = Field(
        default_factory=dict, description="More sbatch options for the job that fetches images and models."
    )
    preflight: bool = Field(True, description="Check paths, images and Slurm's limits before submitting.")
    container_runtime: Literal["pyxis", "apptainer", "docker", "podman", "none"] | None = Field(
        None, description="By default pyxis under Slurm, and whichever is installed under `--local`."
    )
    container_args: Words = Field((), description="More options for the container runtime.")
    python: str = Field("python3", description="Python 3.9 or newer on the compute nodes, for the supervisor.")
    architecture: str = Field("", description="The compute nodes' `uname -m`; by default that of the GPU type.")
    tools_dir: str = Field("", description="Where `srtslurm setup` stages what compute nodes need.")
    binaries: Options = Field(
        default_factory=dict, description="Paths of `etcd`, `nats-server` and `nginx` on the compute nodes."
    )
    templates: str = Field("", description="A folder of templates that replace ours, file by file.")
    max_queued_jobs: Count | None = Field(None, description="Keep no more than this many of a run's jobs queued.")
    recipe_defaults: str = Field("", description="A file of settings that go beneath every recipe's.")
    fabric: dict[str, str | Words] = Field(
        default_factory=dict, description="Values for `@fabric.NAME` in recipes; a list is joined by commas."
    )
    dram: dict[str, Count] = Field(
        default_factory=dict, description="Values for `@dram.NAME`. A node's `total-gb` gives the usual others."
    )
    hardware: dict[str, Hardware] = Field(
        default_factory=dict, description="Additions to the hardware table, by GPU type."
    )

    @field_validator("binaries")
    @classmethod
    def _known(cls, binaries: dict[str, str]) -> dict[str, str]:
        for name in binaries.keys() - _BINARIES:
            raise ValueError(f"no job runs {name}; {did_you_mean(name, _BINARIES)}")
        return binaries
