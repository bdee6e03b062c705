"""NeMo-RL has two sections for asynchronous rollouts. Both reduce to one `Asynchrony`."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from nemo_rl.config.schema.section import Section, inert


@dataclass(frozen=True)
class Asynchrony:
    max_age: int = 0  # the staleness limit, in steps; 0 is synchronous
    in_flight: bool = False  # whether a refit may interrupt responses
    recomputes_cache: bool = False
    max_generating: int | None = None  # groups that are generated at once
    max_held: int | None = None  # groups that are started, and not yet trained on


class AsyncGrpo(Section):
    is_optional = True

    enabled: bool = False
    """Generate the next steps' rollouts while the policy trains."""
    max_trajectory_age_steps: NonNegativeInt = 1
    """This limits staleness: no trained token comes from weights that are more than this many steps old."""
    in_flight_weight_updates: bool = False
    """Refit the engines in the middle of responses. Otherwise a refit waits until the responses end."""
    recompute_kv_cache_after_weight_updates: bool = False
    """Rebuild the KV cache of unfinished responses after a refit. Otherwise they keep the old weights' cache."""
    max_generation_failures: NonNegativeInt | None = None
    """When this is set, it replaces `cluster.max_engine_restarts`."""

    def asynchrony(self) -> Asynchrony:
        age, recomputes = self.max_trajectory_age_steps, self.recompute_kv_cache_after_weight_updates
        return Asynchrony(age, in_flight=self.in_flight_weight_updates and age > 0, recomputes_cache=recomputes)


class AsyncSampler(Section):
    name: Literal["in_order", "windowed"] = "in_order"
    """This chooses which of the next two keys limits staleness. Both train on groups in order, and drop none."""
    max_lookahead_versions: NonNegativeInt = 1
    """With `in_order`, rollouts may come from weights that are this many steps old."""
    max_staleness_versions: NonNegativeInt = 1
    """With `windowed`, rollouts may come from weights that are this many steps old."""

    @property
    def age_key(self) -> str:
        return "max_lookahead_versions" if self.name == "in_order" else "max_staleness_versions"

    @property
    def unused_key(self) -> str | None:
        """The other sampler's key, if only that one is set. A recipe may inherit it, but must then set its own."""
        given = self.model_fields_set - {"name"}
        return None if self.age_key in given else next(iter(given), None)


class AsyncRl(Section):
    sampler: AsyncSampler = AsyncSampler()
    recompute_kv_cache_after_weight_updates: bool = False
    """Rebuild the KV cache of unfinished responses after a refit. With `async_rl`, refits are always in flight."""
    max_inflight_prompts: PositiveInt | None = None
    """At most this many prompts' groups are generated at once."""
    max_buffered_rollouts: PositiveInt | None = None
    """At most this many groups may be started and not yet trained on."""

    min_groups_for_streaming_train: Any = inert("an update has the same gradient whenever it starts")

    def asynchrony(self) -> Asynchrony:
        age, recomputes = getattr(self.sampler, self.sampler.age_key), self.recompute_kv_cache_after_weight_updates
        limits = {"max_generating": self.max_inflight_prompts, "max_held": self.max_buffered_rollouts}
        return Asynchrony(age, in_flight=age > 0, recomputes_cache=recomputes, **limits)
