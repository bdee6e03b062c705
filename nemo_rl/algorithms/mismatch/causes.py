"""The causes of a mismatch: whether a run has each, whether it can be measured, and the key that removes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from nemo_rl.config import Config
from nemo_rl.config.schema.policy import IndexerReplay, RouterReplay
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.model import Model
from nemo_rl.planning.exact import EXACT, exact_problems
from nemo_rl.records.branches import positions_of, runs_of
from nemo_rl.records.trajectory import Sample
from nemo_rl.tracking.breakdown import NEGLIGIBLE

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


NOT_WORTH_MEASURING = Assessment(Presence.UNMEASURABLE, "It is a part of the rest, which is negligible.")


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


def rest(config: Config, model: Model, unmeasured: Sequence[str], error: float, limit: float) -> Assessment:
    generation = config.policy.generation
    if error <= min(limit, NEGLIGIBLE):
        return Assessment(Presence.MEASURABLE, "It is negligible.")
    notes = {
        "This alone is over the guard's limit.": error > limit,
        "The two sides' kernels round differently.": error <= limit,
        f"It includes what was not measured: {', '.join(unmeasured)}.": unmeasured,
        f"It includes the FP8 cache's rounding, which {_VLLM}.kv_cache_dtype=auto removes.": generation.has_fp8_cache,
        "Rounding activations to FP8 enlarges such differences.": generation.in_fp8 and generation.engine.fp8_kernels,
    }
    note = " ".join(text for text, applies in notes.items() if applies)
    if error > limit:
        return Assessment(Presence.MEASURABLE, f"{note} Look for other weights, another temperature or a faulty layer.")
    # A problem with another key has a fix. One with this key is of the model or the machine.
    exact = config.policy.model_copy(update={"generation": generation.model_copy(update={"exact": True})})
    if any(problem.key == EXACT for problem in exact_problems(config.model_copy(update={"policy": exact}), model)):
        return Assessment(Presence.MEASURABLE, f"{note} Exact mode cannot remove it for this model and engine.")
    advice = f"{EXACT}=true removes it, and `nemo-rl check` says what else that needs."
    return Assessment(Presence.MEASURABLE, f"{note} {advice}", f"{EXACT}=true")
