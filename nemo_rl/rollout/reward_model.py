"""A reward model as an environment's reward. It reads the whole conversation through its own chat template."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nemo_rl.config import Config
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.data.chats import Schemas
from nemo_rl.data.dataset import Example
from nemo_rl.data.dialects import ANSWER, ANSWERING, ASKING
from nemo_rl.data.encoder import Encoder
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.rewards import EndedEpisode
from nemo_rl.environments.values import RewardValue
from nemo_rl.planning.engines import EngineLayout
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.reward_models import RewardModelPlan
from nemo_rl.records.trajectory import Tokens
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.start import Runtime


class RewardModelScorer:
    def __init__(
        self, config: Config, planned: RewardModelPlan, tools: Mapping[str, Schemas], examples: Sequence[Example]
    ) -> None:
        """Reads the tokenizer, tries its template on `examples`, and finds the weights. No worker starts yet."""
        self.planned, self._tools, self._encoding = planned, tools, asyncio.Lock()
        policy, model = planned.config, planned.model
        with planned.naming_its_keys():
            size = model.architecture.vocab_size
            tokenizer = Tokenizer(policy.tokenizer, size, tools, planned.longest, needs_template=False)
            tokenizer.require_shown(example for example in examples if example.env_name in planned.environments)
            if ANSWER not in tokenizer.render([ASKING, ANSWERING], None, "a conversation", False):
                cause = "It leaves out the assistant's message, so every response would get the same score."
                raise refuse("policy.tokenizer.chat_template", cause, "Use the reward model's own template.")
            plan = Plan(model, config.cluster.gpus_per_node > 0, False, planned.layout, EngineLayout(0))
            spec = policy_spec(config.model_copy(update={"policy": policy}), plan)
        self._encoder = Encoder(tokenizer, (), config.data, whole=True)
        self.spec = replace(spec, keeps_reference=False)

    async def start(self, runtime: Runtime, number: int) -> None:
        self._ranks = await runtime.start_reward_model(self.spec, number)

    async def __call__(self, example: Example, responses: Sequence[EndedEpisode]) -> list[RewardValue | CallFailed]:
        async with self._encoding:  # a tokenizer is not safe in two threads
            encoded = await asyncio.to_thread(lambda: [self._encode(example, response) for response in responses])
        scores = iter(await self._ranks.score([own for own in encoded if not isinstance(own, CallFailed)]))
        return [own if isinstance(own, CallFailed) else _as_value(next(scores)) for own in encoded]

    def _encode(self, example: Example, response: EndedEpisode) -> Tokens | CallFailed:
        tools = self._tools[example.env_name]
        tools = tools + [tool for tool in example.tools or () if tool not in tools]
        try:
            tokens = self._encoder.whole([*example.messages, *response.messages], tools, example.place)
        except RecipeError as error:  # a template may refuse what the policy wrote
            return CallFailed(error.problems[0].cause, "template")
        if len(tokens) > (longest := self.planned.longest):
            limit = f"env.{example.env_name}.max_model_len = {longest}"
            return CallFailed(f"The conversation has more of the reward model's tokens than {limit}.", "too long")
        return tokens


def _as_value(score: float) -> RewardValue | CallFailed:
    return RewardValue(score, {}, {}) if math.isfinite(score) else CallFailed(f"The reward model gave {score}.")
