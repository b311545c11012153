"""The files of vllm-project/recipes: a model, and the strategies and hardware profiles that it is combined with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, Field

from srtslurm.errors import RecipeError, UserError
from srtslurm.fields import Count, M, Model, Options, Words
from srtslurm.recipe import document
from srtslurm.recipe.document import Document, Key
from srtslurm.recipe.validation import validate
from srtslurm.site.hardware import TABLE

T = TypeVar("T")

# Keys that their web site displays, and that never reach a command.
_DISPLAYED = (
    {"description", "label", "install", "install_note", "kv_offload_support", "architecture"}
    | {"parameter_count", "active_parameters", "supports_dcp", "flashinfer_autotune", "title", "slug", "provider"}
    | {"date_added", "date_updated", "difficulty", "performance_headline", "related_recipes", "platforms"}
    | {"default_hardware", "note"}
)


class OpenSection(Model):
    """The format grows, so keys that we do not know are kept, to be reported."""

    model_config = ConfigDict(extra="allow")


class Layer(OpenSection):
    """Flags and variables. Sections spell them in three ways."""

    base_args: Words = ()
    extra_args: Words = ()
    vllm_args: Words = ()
    base_env: Options = Field({})
    env: Options = Field({})
    extra_env: Options = Field({})
    docker_image: str | dict[str, str | dict[str, str]] = ""
    hardware_overrides: dict[str, "Layer"] = Field({})


class Checkpoint(Layer):
    model_id: str
    min_vllm_version: str = ""
    context_length: int | None = None
    nightly_required: bool = False


class Variant(Layer):
    model_id: str = ""
    min_vllm_version: str = ""
    precision: str = ""
    precision_hardware: Options = Field({})
    supported_hardware: Words = ()
    vram_minimum_gb: float = Field(0, ge=0, allow_inf_nan=False)
    tp: Count | dict[str, Count] | None = None
    default_modes: Options = Field({})


class Feature(OpenSection):
    """A feature, one mode of it, or what replaces either on some hardware."""

    args: Words | None = None
    strategies: Words = ()
    variants: Words = ()
    hardware: Options = Field({})
    hardware_overrides: dict[str, "Feature"] = Field({})
    modes: dict[str, "Feature"] = Field({})
    default_mode: str = ""
    companion: dict[str, Any] = Field({})


class RouterSettings(OpenSection):
    policy: str = ""
    intra_node_data_parallel_size: Count | None = None


class Strategy(Layer):
    """A strategy's file, a model's changes to it, or one role of either."""

    tp: Count | dict[str, Count] | None = None
    nodes: int | dict[str, int] | None = None
    parallelism: str = ""
    pool_modes: Words = ()
    router: RouterSettings = RouterSettings.model_construct()
    prefill: "Strategy | None" = None
    decode: "Strategy | None" = None

    def role(self, name: str) -> "Strategy":
        if name == "agg":
            return self
        return getattr(self, name) or Strategy()


class Meta(OpenSection):
    tasks: Words = ()
    hardware: Options = Field({})


class Dependency(OpenSection):
    command: str
    optional: bool = False
    brand: str | Words = ""


class ModelFile(OpenSection):
    meta: Meta = Field({}, validate_default=True)
    model: Checkpoint
    variants: dict[str, Variant] = Field({"default": {}}, validate_default=True, min_length=1)
    features: dict[str, Feature] = Field({})
    opt_in_features: Words = ()
    hardware_opt_in_features: dict[str, Words] = Field({})
    hardware_overrides: dict[str, Layer] = Field({})
    compatible_strategies: Words = ()
    default_strategy: str = ""
    strategy_hardware: dict[str, Options] = Field({})
    strategy_min_gpus: int | dict[str, int | dict[str, int]] = 0
    strategy_overrides: dict[str, Strategy] = Field({})
    dependencies: tuple[Dependency, ...] = ()
    guide: str = ""


class HardwareProfile(OpenSection):
    id: str = ""
    brand: str
    generation: str | Words = ""
    gpu_count: Count
    vram_gb: float = Field(gt=0)  # of the whole node
    scalable: bool = True
    restricted: bool = False

    @property
    def family(self) -> str:
        return self.generation if isinstance(self.generation, str) else next(iter(self.generation), "")

    def keyed(self, values: Mapping[str, T]) -> T | None:
        """The entry that is most specific to this hardware."""
        return next((values[k] for k in (self.id, self.family, self.brand.lower(), "default") if k in values), None)

    def number(self, value: int | dict[str, int] | None) -> int | None:
        return self.keyed(value) if isinstance(value, dict) else value

    def by_family(self, overrides: Mapping[str, T]) -> T | None:
        if self.family not in overrides and self.brand == "NVIDIA":
            return overrides.get("nvidia")
        return overrides.get(self.family)


class Taxonomy(OpenSection):
    hardware_profiles: dict[str, HardwareProfile]


@dataclass(frozen=True)
class ModelSource:
    document: Document
    spec: ModelFile
    profiles: dict[str, HardwareProfile]
    strategies: dict[str, Strategy]
    checkout: Path | None

    def where(self, *key: str | int) -> str:
        return f"{self.document.file}:{self.document.line(key)}"

    def refuse(self, key: Key, cause: str, fix: str) -> UserError:
        return UserError(f"{self.where(*key)}: error: {cause}; {fix}")


def read(file: str) -> ModelSource:
    """Strategies and profiles come from the checkout that holds the file. A file on its own gets ours."""
    source, spec = _read(file, ModelFile)
    root = next((folder for folder in Path(file).resolve().parents if (folder / "taxonomy.yaml").is_file()), None)
    if not (root and (root / "strategies").is_dir()):
        return ModelSource(source, spec, _own_profiles(), _own_strategies(), None)
    profiles = _read(str(root / "taxonomy.yaml"), Taxonomy)[1].hardware_profiles
    strategies = {path.stem: _read(str(path), Strategy)[1] for path in (root / "strategies").glob("*.yaml")}
    return ModelSource(source, spec, profiles, strategies, root)


def _read(file: str, model: type[M]) -> tuple[Document, M]:
    source = document.read(file)
    try:
        return source, validate(model, source.data or {})
    except RecipeError as error:
        messages: dict[Key, str] = {}
        for problem in error.problems:
            key = document.undotted(problem.key)
            depth = len(source.nearest(key))
            line = source.line(key)
            if problem.cause.endswith("is missing"):
                message = f"{problem.cause}; give a file in the format of vllm-project/recipes"
            else:  # where a value has several forms, pydantic adds the name of each to its key
                message = f"{problem.cause.replace(problem.key, '.'.join(map(str, key[:depth])))}; {problem.fix}"
            messages.setdefault(key[:depth], f"{file}:{line}: error: {message}")
        raise UserError("\n".join(messages.values())) from None


def unknown_keys(value: Any, key: Key = ()) -> Iterator[Key]:
    if isinstance(value, OpenSection):
        extra = value.model_extra or {}
        yield from ((*key, name) for name in extra if name not in _DISPLAYED)
        value = {
            name: item for name, item in value if isinstance(item, OpenSection | dict | tuple) and name not in extra
        }
    if isinstance(value, dict | tuple):
        for name, item in document.entries(value):
            yield from unknown_keys(item, (*key, name))


def _own_profiles() -> dict[str, HardwareProfile]:
    generations = {"sm_90": "hopper", "sm_100": "blackwell", "sm_103": "blackwell", "gfx942": "amd", "gfx950": "amd"}
    return {
        name: HardwareProfile(
            brand=row["vendor"].upper(),
            generation=generations[row["arch"]],
            gpu_count=row["gpus_per_node"],
            vram_gb=row["gpus_per_node"] * row["memory_gb"],
        )
        for name, row in TABLE.items()
        if row["arch"] in generations
    }


def _own_strategies() -> dict[str, Strategy]:
    """What each strategy adds besides its parallelism and wiring."""
    transfer = '{"kv_connector":"NixlConnector","kv_role":"%s","kv_load_failure_policy":"fail"}'
    fabric = {f"NCCL_{name}_ENABLE": "1" for name in ("CUMEM", "MNNVL", "NVLS")} | {"UCX_NET_DEVICES": "all"}
    decode_graphs = ("--compilation-config", '{"cudagraph_mode":"FULL_DECODE_ONLY"}')
    experts = Strategy(vllm_args=("--enable-expert-parallel",))
    return {
        **dict.fromkeys(("single_node_tp", "multi_node_tp", "multi_node_tp_pp", "multi_node_tp_dp"), Strategy()),
        **dict.fromkeys(("single_node_tep", "single_node_dep", "multi_node_tep"), experts),
        "multi_node_dep": Strategy(vllm_args=(*experts.vllm_args, "--data-parallel-hybrid-lb")),
        "pd_cluster": Strategy(
            prefill=Strategy(vllm_args=("--kv-transfer-config", transfer % "kv_producer"), env=fabric),
            decode=Strategy(vllm_args=("--kv-transfer-config", transfer % "kv_consumer", *decode_graphs)),
        ),
    }
