"""Chooses hardware, variant, strategy and features from a model file, and refuses what it does not offer."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from srtslurm.convert.vllm_format import Feature, HardwareProfile, ModelSource, Strategy, Variant
from srtslurm.errors import did_you_mean
from srtslurm.fields import Words
from srtslurm.recipe.document import Key

DISAGGREGATED = "pd_cluster"
MODES = ("tp", "tep", "dep")
_LAYOUTS = {f"{span}_node_{mode}" for span in ("single", "multi") for mode in MODES}
_LAYOUTS |= {"multi_node_tp_pp", "multi_node_tp_dp", DISAGGREGATED}


@dataclass(frozen=True)
class ImportOptions:
    hardware: str
    variant: str = ""
    strategy: str = ""
    features: Sequence[str] = ()  # NAME or NAME=MODE
    without: Sequence[str] = ()
    nodes: int | None = None


@dataclass(frozen=True)
class Choice:
    source: ModelSource
    profile: HardwareProfile
    variant_name: str
    strategy: str
    nodes: int | None

    @property
    def variant(self) -> Variant:
        return self.source.spec.variants[self.variant_name]

    @property
    def overrides(self) -> Strategy:
        return self.source.spec.strategy_overrides.get(self.strategy) or Strategy()

    def mode(self, role: str) -> str:
        """A role's parallelism: tp, tep, dep, tp_pp or tp_dp. A pool keeps to those offered for an undivided model."""
        if role == "agg":
            return self.strategy.partition("_node_")[2]
        offered = {name.partition("_node_")[2].partition("_")[0] for name in _offered(self.source)}
        allowed = [mode for mode in MODES if mode in offered] or ["tp"]
        allowed = [mode for mode in allowed if mode in self.overrides.pool_modes] or allowed
        wanted = self.overrides.role(role).parallelism or "tp"
        return wanted if wanted in allowed else allowed[0]

    def nodes_of(self, role: str) -> int:
        """The nodes that a role takes, where 0 is half a node."""
        if self.nodes:
            return self.nodes
        if role == "agg":
            usual = 2 if self.strategy.startswith("multi") else 1
            return max(usual, _least_nodes(self.source, self.profile, self.strategy))
        share = self.variant.vram_minimum_gb / self.profile.vram_gb
        floor = _least_nodes(self.source, self.profile, self.mode(role))
        if share <= 0.5 and self.profile.gpu_count > 1:
            return floor
        return max(1, math.ceil(share), floor)


def choose(source: ModelSource, options: ImportOptions) -> Choice:
    spec = source.spec
    if "omni" in spec.meta.tasks:
        raise source.refuse(("meta", "tasks"), "this model is served by vLLM-Omni, which we do not run", "pick another")
    usual = "default" if "default" in spec.variants else next(iter(spec.variants))
    name = options.variant or usual
    _require(source, ("variants",), "variant", name, spec.variants)
    profile = _profile(source, options.hardware.lower())
    if obstacle := _obstacle(spec.variants[name], profile):
        others = [other for other, variant in spec.variants.items() if not _obstacle(variant, profile)]
        fix = f"use --variant {' or '.join(others)}" if others else "choose other hardware"
        raise source.refuse(("variants", name), f"the {name} variant {obstacle}, not {profile.id}", fix)
    allowed = [strategy for strategy in _offered(source) if _allows(source, profile, strategy)]
    if not allowed:
        raise source.refuse(("compatible_strategies",), f"no strategy suits {profile.id}", "choose other hardware")
    wide = options.nodes > 1 if options.nodes else spec.variants[name].vram_minimum_gb > profile.vram_gb
    strategy = options.strategy or _recommended(source, allowed, wide)
    if strategy not in allowed:
        cause = f"{strategy} is not offered for this model on {profile.id}"
        raise source.refuse(("compatible_strategies",), cause, f"use one of: {', '.join(allowed)}")
    if options.nodes and strategy != DISAGGREGATED and (options.nodes > 1) != strategy.startswith("multi"):
        raise source.refuse((), f"{strategy} cannot have --nodes {options.nodes}", "choose another --strategy")
    return Choice(source, profile, name, strategy, options.nodes)


def _require(source: ModelSource, key: Key, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise source.refuse(key, f"no {kind} is named {name}", did_you_mean(name, known) if known else "it has none")


def _profile(source: ModelSource, name: str) -> HardwareProfile:
    _require(source, (), "hardware profile", name, source.profiles)
    profile = source.profiles[name].model_copy(update={"id": name})
    marked = source.spec.meta.hardware.get(name)
    if profile.brand not in ("NVIDIA", "AMD"):
        raise source.refuse((), f"{name} is not an NVIDIA or AMD GPU, and we run only those", "choose other hardware")
    if marked == "unsupported" or (profile.restricted and not marked):
        raise source.refuse(("meta", "hardware", name), f"the model is not offered on {name}", "choose other hardware")
    return profile


def _obstacle(variant: Variant, profile: HardwareProfile) -> str:
    if variant.supported_hardware and profile.id not in variant.supported_hardware:
        return f"runs on {', '.join(variant.supported_hardware)}"
    needs = variant.precision_hardware
    if not needs and variant.precision in ("nvfp4", "fp4"):
        needs = {"brand": "NVIDIA", "generation": "blackwell"}
    has = {"brand": profile.brand, "generation": profile.family}
    if any(needs.get(key, has[key]) != has[key] for key in has):
        return f"needs {' '.join(needs.values())}"
    return ""


def _offered(source: ModelSource) -> list[str]:
    added = [name for name, marks in source.spec.strategy_hardware.items() if "supported" in marks.values()]
    return list(dict.fromkeys([*source.spec.compatible_strategies, *added]))


def _allows(source: ModelSource, profile: HardwareProfile, strategy: str) -> bool:
    mark = profile.keyed(source.spec.strategy_hardware.get(strategy, {}))
    listed = mark != "unsupported" if mark else strategy in source.spec.compatible_strategies
    fits = _least_nodes(source, profile, strategy) <= 1 if strategy.startswith("single") else profile.scalable
    return listed and fits and strategy in _LAYOUTS and strategy in source.strategies


def _least_nodes(source: ModelSource, profile: HardwareProfile, layout: str) -> int:
    """The nodes that the file's floor on GPUs comes to, for a strategy or a pool's mode."""
    floors = source.spec.strategy_min_gpus
    gpus = _gpu_floor(floors, layout)
    if isinstance(floors, dict):
        gpus = max(gpus, _gpu_floor(floors.get(profile.id, 0), layout))
    return math.ceil(gpus / profile.gpu_count)


def _gpu_floor(floors: int | Mapping[str, object], layout: str) -> int:
    if isinstance(floors, int):
        return max(floors, 0)
    for name in (layout, f"multi_node_{layout}", f"single_node_{layout}"):
        if name in floors:
            floor = floors[name]
            return floor if isinstance(floor, int) else 0
    return 0


def _recommended(source: ModelSource, allowed: list[str], wide: bool) -> str:
    default = source.spec.default_strategy
    order = [default, "single_node_tp", *sorted(allowed, key=lambda name: name == DISAGGREGATED)]
    if wide:
        order = [default.replace("single", "multi"), "multi_node_tp", "multi_node_dep", "multi_node_tep", *order]
    return next(name for name in order if name in allowed)


def features(choice: Choice, options: ImportOptions) -> dict[str, Feature]:
    """The features that are on, by NAME or NAME=MODE, each as it is on this hardware."""
    source = choice.source
    spec = source.spec
    asked = {name: mode for name, _, mode in (word.partition("=") for word in options.features)}
    for name in (*asked, *options.without):
        _require(source, ("features",), "feature", name, spec.features)
        if name in asked and name in options.without:
            raise source.refuse(("features", name), f"{name} is turned both on and off", "drop one of the options")
    off = {*spec.opt_in_features, *spec.hardware_opt_in_features.get(choice.profile.id, ())}
    off -= {*choice.variant.default_modes, *asked}
    off |= set(options.without)
    chosen = {}
    for name, feature in spec.features.items():
        if name in off:
            continue
        mode = _feature_mode(choice, name, asked.get(name))
        if _eligible(feature, choice) and (mode or not feature.modes):
            label = f"{name}={mode}" if mode else name
            chosen[label] = feature.model_copy(update={"args": _feature_args(feature, mode, choice.profile)})
        elif name in asked:
            cause = f"{asked[name] or name} is not offered for the {choice.variant_name} variant"
            cause += f" on {choice.profile.id} with {choice.strategy}"
            raise source.refuse(("features", name), cause, "leave it out")
    return chosen


def _feature_mode(choice: Choice, name: str, wanted: str | None) -> str:
    """The first of a feature's modes that suits the choice, or nothing if none does."""
    feature = choice.source.spec.features[name]
    candidates = [choice.variant.default_modes.get(name, ""), feature.default_mode, *feature.modes]
    if wanted:
        _require(choice.source, ("features", name), f"mode of {name}", wanted, feature.modes)
        candidates = [wanted]
    for mode in candidates:
        if mode in feature.modes and _eligible(feature.modes[mode], choice):
            return mode
    return ""


def _feature_args(feature: Feature, mode: str, profile: HardwareProfile) -> Words | None:
    if mode:
        feature = feature.modes[mode]
        special = profile.keyed(feature.hardware_overrides)
    else:
        special = profile.by_family(feature.hardware_overrides)
    if special and special.args is not None:
        return special.args
    return feature.args


def _eligible(feature: Feature, choice: Choice) -> bool:
    if feature.strategies and choice.strategy not in feature.strategies:
        return False
    if feature.variants and choice.variant_name not in feature.variants:
        return False
    return choice.profile.keyed(feature.hardware) != "unsupported"
