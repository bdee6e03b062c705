"""NeMo-RL has two sections for asynchronous rollouts. Either comes to one `Asynchrony`."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from nemo_rl.config.schema.section import Section, inert


@dataclass(frozen=True)
class Asynchrony:
    max_age: int = 0  # 0 is synchronous
    in_flight: bool = False
    recomputes_cache: bool = False
    max_generating: int | None = None  # groups
    max_held: int | None = None  # groups that are started, and not yet trained on


class AsyncGrpo(Section):
    is_optional = True

    enabled: bool = False
    """Generate the next steps' rollouts while the policy trains."""
    max_trajectory_age_steps: NonNegativeInt = 1
    """No trained token comes from weights that are more steps old than this."""
    in_flight_weight_updates: bool = False
    """Refit in the middle of responses. Otherwise a refit waits for them to end."""
    recompute_kv_cache_after_weight_updates: bool = False
    """Such a response then reads its tokens again. Otherwise it keeps the old weights' keys and values."""
    max_generation_failures: NonNegativeInt | None = None
    """When set, it stands in for `cluster.max_engine_restarts`."""

    def asynchrony(self) -> Asynchrony:
        age, recomputes = self.max_trajectory_age_steps, self.recompute_kv_cache_after_weight_updates
        return Asynchrony(age, self.in_flight_weight_updates, recomputes)


class Sampler(Section):
    name: Literal["in_order", "windowed"] = "in_order"
    """Which of the next two keys limits the age. Under both, groups are trained on in order and none is dropped."""
    max_lookahead_versions: NonNegativeInt = 1
    max_staleness_versions: NonNegativeInt = 1

    @property
    def age_key(self) -> str:
        return "max_lookahead_versions" if self.name == "in_order" else "max_staleness_versions"

    @property
    def unused_key(self) -> str | None:
        """A recipe may inherit the other sampler's key, but must then set its own."""
        given = self.model_fields_set - {"name"}
        return None if self.age_key in given else next(iter(given), None)


class AsyncRl(Section):
    sampler: Sampler = Sampler()
    recompute_kv_cache_after_weight_updates: bool = False
    """As in `grpo.async_grpo`. Under this section, refits are always in flight."""
    max_inflight_prompts: PositiveInt | None = None
    """Groups that are being generated at once."""
    max_buffered_rollouts: PositiveInt | None = None
    """Groups that are started and not yet trained on."""

    min_groups_for_streaming_train: Any = inert("an update has the same gradient whenever it starts")

    def asynchrony(self) -> Asynchrony:
        age, recomputes = getattr(self.sampler, self.sampler.age_key), self.recompute_kv_cache_after_weight_updates
        return Asynchrony(age, True, recomputes, self.max_inflight_prompts, self.max_buffered_rollouts)
