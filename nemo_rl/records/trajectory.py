"""The record that flows from the engines to the loss. Text is tokenised once, and never again."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nemo_rl.records.replay import NO_REPLAY, Replay

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]
Versions = NDArray[np.int32]  # of the weights that sampled each token: the number of steps before them
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Branch:
    """Makes a sequence a tree: the token at `start` follows the one at `parent`, and not the one before it.

    Both count from the start of the prompt, through the response. The last token of a path is no input, so its entry
    in the replay means nothing.
    """

    start: int  # never in the prompt
    parent: int  # less than `start`; -1 if nothing comes before the token
    reason: str = ""  # why the episode branched here


@dataclass(frozen=True, eq=False)
class Trajectory:
    prompt: Tokens  # one array for the whole group
    response: Tokens  # the stop token included
    loss_mask: NDArray[np.bool_]  # [response]: the loss mask, true on the tokens that the policy generated
    logprobs: Floats  # [generated]: under the distribution that was sampled
    versions: Versions  # [generated]
    finish_reason: FinishReason
    group: int
    text: str = ""
    reward: float | None = None  # the weighted sum that is trained on; None if a part of it failed
    components: dict[str, float] = field(default_factory=dict)  # the named rewards, unweighted
    replay: Replay = NO_REPLAY
    counts: dict[str, int] = field(default_factory=dict)  # of an episode's events, for the metrics
    error: str | None = None  # why a reward failed. If it has weight 0, `reward` is still there.
    # What follows the prompt in an episode of several turns. Each assistant message has its turn's `reward`.
    messages: list[dict[str, Any]] = field(default_factory=list)
    extras: dict[str, str] = field(default_factory=dict)  # texts that the rewards logged, such as the answer they read
    solved: bool | None = None  # by `solved_by` or `solved_threshold`; None if the recipe sets neither
    sole_reward: float | None = None  # unweighted, if training has one reward and that is a plain number
    optional_rewards: tuple[str, ...] = ()  # the rewards whose names count only where `components` has them
    failed_rewards: tuple[str, ...] = ()
    branches: tuple[Branch, ...] = ()  # by `start`

    @property
    def turns(self) -> int:
        if "calls" in self.counts:  # an agent's responses may adjoin
            return self.counts["calls"]
        if len(self.logprobs) == len(self.response):
            return 1
        return 1 + int(np.count_nonzero(self.loss_mask[1:] > self.loss_mask[:-1]))

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


@dataclass(frozen=True, eq=False)
class TeacherLogprobs:
    """A teacher's log-probabilities of a sample. policy/distillation/teacher_logprobs.py writes and reads them."""

    teacher: int
    parts: tuple[np.ndarray, ...]  # each [labels, ...]


@dataclass(frozen=True, eq=False)
class Sample:
    """What the policy is given: a sequence, and the values that the loss wants for each label."""

    prompt: Tokens
    response: Tokens
    loss_mask: NDArray[np.bool_]  # [response]: the tokens that have a label
    columns: dict[str, Any] = field(default_factory=dict)  # each [labels], or one number for all of them
    replay: Replay = NO_REPLAY
    labels: Tokens | None = None  # [response]: the tokens to score, where they are not those that come next
    teacher_logprobs: TeacherLogprobs | None = None
    pair: int | None = None  # the two samples of a preference pair have one number, and stay in one micro-batch
    branches: tuple[Branch, ...] = ()  # by `start`

    @classmethod
    def scoring(cls, prompt: Tokens, response: Tokens) -> "Sample":
        return cls(prompt, response, np.ones(len(response), bool))

    def with_columns(self, **columns: Floats | float) -> "Sample":
        return replace(self, columns=self.columns | columns)


def masks_by_branch(record: Trajectory | Sample) -> list[NDArray[np.bool_]]:
    """The loss mask, cut at the start of each branch. Parts without a label are left out."""
    masks = np.split(record.loss_mask, [branch.start - len(record.prompt) for branch in record.branches])
    return [mask for mask in masks if mask.any()]
