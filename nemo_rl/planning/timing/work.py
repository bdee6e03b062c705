"""The tokens of a step, and the micro-batches that they make."""

import math
from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError

_USUAL_PROMPT = 256


@dataclass(frozen=True)
class SampleLengths:
    """Every group has one prompt of this length, and all of its responses are equally long."""

    prompt: int
    response: int

    @classmethod
    def of(cls, config: Config, prompt: int | None = None, response: int | None = None) -> "SampleLengths":
        """A response that is not given is as long as the recipe allows, and a prompt takes what it leaves."""
        limit = config.policy.max_total_sequence_length
        longest = limit if config.offline else config.policy.generation.max_new_tokens * config.max_turns
        if prompt is None:
            prompt = max(limit - longest, min(_USUAL_PROMPT, limit // 4))
            prompt = max(1, min(prompt, limit - (response or 1)))
        response = response or max(1, min(longest, limit - prompt))
        if prompt + response > limit or response > longest:
            cause = f"A prompt of {prompt:,} tokens with a response of {response:,} cannot occur in this recipe."
            raise UserError(f"{cause}\n  It allows {limit:,} tokens in all, and {min(longest, limit):,} in a response.")
        return cls(prompt, response)

    @property
    def total(self) -> int:
        return self.prompt + self.response


@dataclass(frozen=True)
class Work:
    """One data-parallel rank's micro-batches in a pass. Numbers of prompts and responses are means."""

    lengths: SampleLengths
    micro_batches: int
    prompts: float  # in a micro-batch
    responses: float

    @classmethod
    def of(
        cls, policy: PolicyConfig, lengths: SampleLengths, samples: int, group: int, data: int, training: bool
    ) -> "Work":
        """With sequence packing, as many of a group's responses as fit in a micro-batch share their prompt."""
        if by_tokens := policy.batching_by_tokens:
            room = by_tokens.train_mb_tokens if training else by_tokens.logprob_mb_tokens
            sharing = max(1, min(group, samples, (room - lengths.prompt) // lengths.response))
            together = max(1, room // (lengths.prompt + sharing * lengths.response))
        else:
            sharing, together = 1, policy.train_micro_batch_size if training else policy.logprob_batch_size
        groups = math.ceil(samples / group)
        prompts = groups * math.ceil(samples / groups / sharing)
        micro_batches = math.ceil(prompts / data / together)
        slots = min(prompts, micro_batches * data)  # a rank may have nothing to do
        return cls(lengths, micro_batches, prompts / slots, samples / slots)

    @property
    def tokens(self) -> float:
        return self.prompts * self.lengths.prompt + self.labels

    @property
    def labels(self) -> float:
        return self.responses * self.lengths.response

    def keys(self, most: int) -> float:
        """The sum over a micro-batch's tokens of the keys that each sees, if it sees at most `most`."""

        def up_to(length: int) -> float:
            full = min(length, most)
            return full * (full + 1) / 2 + (length - full) * most

        in_prompt = up_to(self.lengths.prompt)
        return self.prompts * in_prompt + self.responses * (up_to(self.lengths.total) - in_prompt)
