"""One episode: the policy's responses, and the environment's replies between them. Tokens are only ever appended."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.attempt import Attempt, Reply
from nemo_rl.records.sampling import Completion
from nemo_rl.records.trajectory import FinishReason, Tokens, Trajectory


@dataclass
class Episode:
    prompt: Prompt
    responses: list[Completion] = field(default_factory=list)
    between: list[Tokens] = field(default_factory=list)  # what follows each response but the last
    history: list[dict[str, Any]] = field(default_factory=list)
    reply: Reply = Reply()  # noqa: RUF009
    components: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    is_out_of_room: bool = False

    @property
    def context(self) -> Tokens:
        return np.concatenate([self.prompt.tokens, *self._parts()]) if self.responses else self.prompt.tokens

    def attempt(self) -> Attempt:
        example, last = self.prompt.example, self.responses[-1]
        history, state = list(self.history), self.reply.state
        return Attempt(example.messages, last.text, last.finish_reason, example.gold, example.row, history, [], state)

    def go_on(self, reply: Reply, tokens: Tokens) -> None:
        self.history += [{"role": "assistant", "content": self.responses[-1].text}, *reply.messages]
        self.between.append(tokens)
        self.reply = reply

    def trajectory(self, is_scored: bool) -> Trajectory:
        last, earlier = self.responses[-1], "".join(f"{own['content']}\n" for own in self.history)
        reason: FinishReason = "length" if self.is_out_of_room else last.finish_reason
        trajectory = Trajectory(
            self.prompt.tokens,
            last.tokens,
            _all_written(len(last.tokens)),
            last.logprobs,
            last.versions,
            reason,
            self.prompt.serial,
            earlier + last.text,
            float(sum(self.components.values())) if is_scored else None,
            {name: value for name, value in self.components.items() if name and is_scored},
            last.routes,
            self.counts,
        )
        return self._with_earlier_turns(trajectory) if self.between else trajectory

    def _with_earlier_turns(self, trajectory: Trajectory) -> Trajectory:
        parts, routes = self._parts(), trajectory.routes
        for earlier in reversed(self.responses[:-1]):  # a token keeps the routes that it was first given
            if routes is not None and earlier.routes is not None:
                routes = np.concatenate([earlier.routes, routes[len(earlier.routes) :]])
        return replace(
            trajectory,
            response=np.concatenate(parts),
            written=np.repeat(np.arange(len(parts)) % 2 == 0, list(map(len, parts))),
            logprobs=np.concatenate([own.logprobs for own in self.responses]),
            versions=np.concatenate([own.versions for own in self.responses]),
            routes=routes,
        )

    def _parts(self) -> list[Tokens]:
        pairs = zip_longest((own.tokens for own in self.responses), self.between)
        return [part for pair in pairs for part in pair if part is not None]


def _all_written(length: int) -> NDArray[np.bool_]:
    """A view, since a mask of its own for each response is a twentieth of the driver's work."""
    return _trues(1 << length.bit_length())[:length]


@cache
def _trues(length: int) -> NDArray[np.bool_]:
    return np.frombuffer(b"\1" * length, bool)  # which cannot be written to
