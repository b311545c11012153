"""Chooses hardware, variant, strategy and features from a model file, and refuses what it does not offer."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from srtslurm.convert.vllm_format import Feature, Profile, Source, Strategy, Variant
from srtslurm.errors import did_you_mean
from srtslurm.recipe.document import Key

DISAGGREGATED = "pd_cluster"
MODES = ("tp", "tep", "dep")
_LAYOUTS = {f"{span}_node_{mode}" for span in ("single", "multi") for mode in MODES}
_LAYOUTS |= {"multi_node_tp_pp", "multi_node_tp_dp", DISAGGREGATED}


@dataclass(frozen=True)
class Wish:
    hardware: str
    variant: str = ""
    strategy: str = ""
    features: Sequence[str] = ()  # NAME or NAME=MODE
    without: Sequence[str] = ()
    nodes: int | None = None


@dataclass(frozen=True)
class Choice:
    source: Source
    profile: Profile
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
        """tp, tep, dep, tp_pp or tp_dp. A pool keeps to the modes in which the model is offered undivided."""
        if role == "agg":
            return self.strategy.partition("_node_")[2]
        offered = {name.partition("_node_")[2].partition("_")[0] for name in _offered(self.source)}
        allowed = [mode for mode in MODES if mode in offered] or ["tp"]
        allowed = [mode for mode in allowed if mode in self.overrides.pool_modes] or allowed
        wanted = self.overrides.role(role).parallelism or "tp"
        return wanted if wanted in allowed else allowed[0]

    def nodes_of(self, role: str) -> int:
        """0 is half a node."""
        if self.nodes:
            return self.nodes
        if role == "agg":
            return max(1 + self.strategy.startswith("multi"), _least_nodes(self.source, self.profile, self.strategy))
        share = self.variant.vram_minimum_gb / self.profile.vram_gb
        floor = _least_nodes(self.source, self.profile, self.mode(role))
        return max(0 if share <= 0.5 and self.profile.gpu_count > 1 else max(1, math.ceil(share)), floor)


def choose(source: Source, wish: Wish) -> Choice:
    spec = source.spec
    if "omni" in spec.meta.tasks:
        raise source.refuse(("meta", "tasks"), "this model is served by vLLM-Omni, which we do not run", "pick another")
    name = wish.variant or ("default" if "default" in spec.variants else next(iter(spec.variants)))
    _require(source, ("variants",), "variant", name, spec.variants)
    profile = _profile(source, wish.hardware.lower())
    if obstacle := _obstacle(spec.variants[name], profile):
        others = [other for other, variant in spec.variants.items() if not _obstacle(variant, profile)]
        fix = f"use --variant {' or '.join(others)}" if others else "choose other hardware"
        raise source.refuse(("variants", name), f"the {name} variant {obstacle}, not {profile.id}", fix)
    allowed = [strategy for strategy in _offered(source) if _allows(source, profile, strategy)]
    if not allowed:
        raise source.refuse(("compatible_strategies",), f"no strategy suits {profile.id}", "choose other hardware")
    wide = wish.nodes > 1 if wish.nodes else spec.variants[name].vram_minimum_gb > profile.vram_gb
    strategy = wish.strategy or _recommended(source, allowed, wide)
    if strategy not in allowed:
        cause = f"{strategy} is not offered for this model on {profile.id}"
        raise source.refuse(("compatible_strategies",), cause, f"use one of: {', '.join(allowed)}")
    if wish.nodes and strategy != DISAGGREGATED and (wish.nodes > 1) != strategy.startswith("multi"):
        raise source.refuse((), f"{strategy} cannot have --nodes {wish.nodes}", "choose another --strategy")
    return Choice(source, profile, name, strategy, wish.nodes)


def _require(source: Source, key: Key, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise source.refuse(key, f"no {kind} is named {name}", did_you_mean(name, known) if known else "it has none")


def _profile(source: Source, name: str) -> Profile:
    _require(source, (), "hardware profile", name, source.profiles)
    profile, marked = source.profiles[name].model_copy(update={"id": name}), source.spec.meta.hardware.get(name)
    if profile.brand not in ("NVIDIA", "AMD"):
        raise source.refuse((), f"{name} is not an NVIDIA or AMD GPU, and we run only those", "choose other hardware")
    if marked == "unsupported" or (profile.restricted and not marked):
        raise source.refuse(("meta", "hardware", name), f"the model is not offered on {name}", "choose other hardware")
    return profile


def _obstacle(variant: Variant, profile: Profile) -> str:
    if variant.supported_hardware and profile.id not in variant.supported_hardware:
        return f"runs on {', '.join(variant.supported_hardware)}"
    blackwell = {"brand": "NVIDIA", "generation": "blackwell"} if variant.precision in ("nvfp4", "fp4") else {}
    needs, has = variant.precision_hardware or blackwell, {"brand": profile.brand, "generation": profile.family}
    return f"needs {' '.join(needs.values())}" if any(needs.get(key, has[key]) != has[key] for key in has) else ""


def _offered(source: Source) -> list[str]:
    added = [name for name, marks in source.spec.strategy_hardware.items() if "supported" in marks.values()]
    return list(dict.fromkeys([*source.spec.compatible_strategies, *added]))


def _allows(source: Source, profile: Profile, strategy: str) -> bool:
    mark = profile.keyed(source.spec.strategy_hardware.get(strategy, {}))
    listed = mark != "unsupported" if mark else strategy in source.spec.compatible_strategies
    fits = _least_nodes(source, profile, strategy) <= 1 if strategy.startswith("single") else profile.scalable
    return listed and fits and strategy in _LAYOUTS and strategy in source.strategies


def _least_nodes(source: Source, profile: Profile, layout: str) -> int:
    """From the file's floor on GPUs, for a strategy or a pool's mode."""
    floors, least = source.spec.strategy_min_gpus, 0
    for floor in (floors, floors.get(profile.id, 0)) if isinstance(floors, dict) else (floors,):
        names = (layout, f"multi_node_{layout}", f"single_node_{layout}")
        gpus = next((floor[name] for name in names if name in floor), 0) if isinstance(floor, dict) else floor
        least = max(least, gpus if isinstance(gpus, int) else 0)
    return math.ceil(least / profile.gpu_count)


def _recommended(source: Source, allowed: list[str], wide: bool) -> str:
    default = source.spec.default_strategy
    wider = [default.replace("single", "multi"), "multi_node_tp", "multi_node_dep", "multi_node_tep"]
    order = [*wider * wide, default, "single_node_tp", *sorted(allowed, key=lambda name: name == DISAGGREGATED)]
    return next(name for name in order if name in allowed)


def features(choice: Choice, wish: Wish) -> dict[str, Feature]:
    """Those that are on, by NAME or NAME=MODE, each as it is on this hardware."""
    source, spec, profile = choice.source, choice.source.spec, choice.profile
    asked = {name: mode for name, _, mode in (word.partition("=") for word in wish.features)}
    for name in (*asked, *wish.without):
        _require(source, ("features",), "feature", name, spec.features)
        if name in asked and name in wish.without:
            raise source.refuse(("features", name), f"{name} is turned both on and off", "drop one of the options")
    off = {*spec.opt_in_features, *spec.hardware_opt_in_features.get(profile.id, ())}
    off = off - {*choice.variant.default_modes, *asked} | set(wish.without)
    chosen = {}
    for name, feature in spec.features.items():
        if name in off:
            continue
        if wanted := asked.get(name):
            _require(source, ("features", name), f"mode of {name}", wanted, feature.modes)
        order = [wanted] if wanted else [choice.variant.default_modes.get(name), feature.default_mode, *feature.modes]
        mode = next((m for m in order if m and m in feature.modes and _eligible(feature.modes[m], choice)), "")
        if _eligible(feature, choice) and (mode or not feature.modes):
            usual = feature.modes[mode] if mode else feature
            special = (profile.keyed if mode else profile.by_family)(usual.hardware_overrides)
            args = special.args if special and special.args is not None else usual.args
            chosen[f"{name}={mode}" if mode else name] = feature.model_copy(update={"args": args})
        elif name in asked:
            cause = f"{wanted or name} is not offered for the {choice.variant_name} variant"
            raise source.refuse(("features", name), f"{cause} on {profile.id} with {choice.strategy}", "leave it out")
    return chosen


def _eligible(feature: Feature, choice: Choice) -> bool:
    return (
        choice.strategy in (feature.strategies or [choice.strategy])
        and choice.variant_name in (feature.variants or [choice.variant_name])
        and choice.profile.keyed(feature.hardware) != "unsupported"
    )
