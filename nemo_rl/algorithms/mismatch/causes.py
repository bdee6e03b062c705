"""The causes of a mismatch: whether a run has each, whether it can be measured, and the key that removes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from nemo_rl.config import Config
from nemo_rl.config.schema.policy import IndexerReplay, RouterReplay
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.branches import positions_of, runs_of
from nemo_rl.records.trajectory import Sample

_VLLM = "policy.generation.vllm_cfg"


class Presence(Enum):
    ABSENT = auto()
    REMOVED = auto()  # by a key that the run has set, so a pass without it shows what it gains
    MEASURABLE = auto()
    UNMEASURABLE = auto()


@dataclass(frozen=True)
class Assessment:
    presence: Presence
    note: str
    override: str | None = None


def staleness(config: Config, age: int) -> Assessment:
    if not age:
        return Assessment(Presence.ABSENT, "Every token was sampled with the trainer's weights.")
    found = f"The responses came from weights up to {age} step(s) older than the trainer's."
    if config.online.rollout_dumps.read_dir:
        note = f"{found} Measuring that takes an engine, so run without grpo.rollout_dumps.read_dir."
        return Assessment(Presence.UNMEASURABLE, config.in_own_words(note))
    override = config.in_own_words("grpo.async_grpo.enabled=false")
    if config.async_rl and not config.at("grpo.async_grpo.enabled"):
        override = f"async_rl.sampler.{config.async_rl.sampler.age_key}=0"
    return Assessment(Presence.MEASURABLE, f"{found} {override} removes it.", override)


def routing(config: Config, model: Architecture) -> Assessment:
    if not model.experts:
        return Assessment(Presence.ABSENT, "The model has no routed experts.")
    if config.policy.generation.exact:  # which refuses a replay
        return Assessment(Presence.ABSENT, "In exact mode, the routers differ only if something before them does.")
    return _replay("policy.router_replay", config.policy.router_replay, "routed experts")


def indexer(config: Config, model: Architecture, samples: Sequence[Sample]) -> Assessment:
    if not model.indexer:
        return Assessment(Presence.ABSENT, "The model has no sparse attention.")
    # A token at position p is predicted from p keys.
    if all(positions_of(runs_of(sample)).max() <= model.indexer.top_k for sample in samples):
        return Assessment(Presence.ABSENT, f"These responses end within index_topk, {model.indexer.top_k:,} tokens.")
    return _replay("policy.indexer_replay", config.policy.indexer_replay, "selections")


def _replay(key: str, settings: RouterReplay | IndexerReplay, choices: str) -> Assessment:
    if not settings.enabled:
        note = (
            f"The engine's {choices} were not recorded. {key}.enabled=true removes this part, and adding "
            f"{key}.measure_only=true measures it and trains as before."
        )
        return Assessment(Presence.UNMEASURABLE, note, f"{key}.enabled=true")
    if settings.measure_only:
        override = f"{key}.measure_only=false"
        return Assessment(Presence.MEASURABLE, f"{override} removes it, by replaying the engine's {choices}.", override)
    return Assessment(Presence.REMOVED, f"{key} has removed it, by replaying the engine's {choices}.")


def rest(config: Config, unmeasured: Sequence[str], is_too_large: bool) -> Assessment:
    generation = config.policy.generation
    if generation.exact and not is_too_large:
        return Assessment(Presence.MEASURABLE, "In exact mode, the two sides' kernels round alike.")
    note = "This alone is over the guard's limit." if is_too_large else "The two sides' kernels round differently."
    if unmeasured:
        note += f" It includes what was not measured: {', '.join(unmeasured)}."
    if generation.has_fp8_cache:
        note += f" It includes the FP8 cache's rounding, which a run with {_VLLM}.kv_cache_dtype=auto lacks."
    if generation.in_fp8 and generation.engine.fp8_kernels:
        note += " Rounding activations to FP8 enlarges such differences."
    if is_too_large:
        return Assessment(
            Presence.MEASURABLE, f"{note} Look for other weights, another temperature or a different layer."
        )
    override = "policy.generation.exact=true"
    return Assessment(
        Presence.MEASURABLE, f"{note} {override} removes it, where `nemo-rl check` accepts that.", override
    )
