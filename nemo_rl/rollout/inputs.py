"""Everything that a run reads before a worker starts, so that a mistake in any of it costs seconds."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np

from nemo_rl.agents.agent import Agent
from nemo_rl.agents.functions import check_agent
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.data.examples import Example, load_examples
from nemo_rl.data.prompts import Prompt, PromptStream, validation_prompts
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.environment import Environment
from nemo_rl.environments.functions import check_custom_functions
from nemo_rl.environments.tool_calls import Reader, reader_for
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.models.model import Model
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.reward_models import plan_reward_models
from nemo_rl.records.trajectory import Tokens
from nemo_rl.rollout.reward_model import RewardModelScorer
from nemo_rl.runtime.specs import engine_spec, stop_tokens_of
from nemo_rl.runtime.start import Runtime

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]
    environments: dict[str, Environment]
    call_readers: dict[str, Reader]  # by environment
    examples: Sequence[Example]
    prompts: PromptStream
    validation: list[Prompt]
    overlong_validation: Sequence[Example] = ()  # too long to be asked, and not among `validation`
    reward_models: Sequence[RewardModelScorer] = ()
    agents: Mapping[str, Agent] = field(default_factory=dict)  # by environment

    async def start(self, runtime: Runtime) -> None:
        """Starts the agents' endpoints and the reward models, which end with the runtime."""
        for agent in self.agents.values():
            await runtime.closing.enter_async_context(agent.serving())
        for number, scorer in enumerate(self.reward_models, start=1):
            await scorer.start(runtime, number)

    def last_step(self, config: Config) -> int:
        """At the latest: dropped prompts and dynamic sampling use the data up sooner."""
        rounds = math.ceil(self.prompts.remaining / config.online.prompts_per_round)
        return min(config.online.max_num_steps, rounds)

    def engine_spec(self, config: Config, plan: Plan) -> EngineSpec:
        gives_replies = any(env.config.step or env.config.episode_runner for env in self.environments.values())
        return engine_spec(config, plan, self.tokenizer, requests_have_stop_strings=gives_replies or bool(self.agents))

    def first_tokens(self, count: int) -> Tokens:
        """Real prompts end to end, for a refit's probe: on random tokens, precision alone would fail it."""
        tokens, examples = np.zeros(0, np.int32), cycle(self.examples)
        while len(tokens) < count:
            tokens = np.concatenate([tokens, self.tokenizer.encode(next(examples))])
        return tokens[:count]


def read_inputs(config: Config, model: Model, closing: ExitStack, trains: bool = True) -> Inputs:
    """Unless the run `trains`, there are no training prompts, and no environments but validation's."""
    grpo, data, cluster = config.online, config.data, config.cluster
    check_custom_functions(config)
    environments = {}
    for name in sorted({source.env_name for _, source in data.sources_in_use(trains)}):
        check_agent(name, config.env[name])
        environments[name] = Environment(name, config.env[name], cluster.heartbeat_timeout_s, cluster.in_process)
        closing.callback(environments[name].close)

    splits = load_examples(config, trains)
    for warning in splits.warnings():
        logger.warning("%s", warning.cause)
    for key in ("val_at_start", "val_at_end", "stop_at_validation_metric"):
        if trains and getattr(grpo, key) and not splits.validation:
            remedy = "Set data.validation, or data.train.split_validation_size."
            raise refuse(f"grpo.{key}", "There is no validation data.", remedy)

    tools = {name: environment.toolbox.schemas for name, environment in environments.items()}
    longest, seed = config.longest_prompt, grpo.seed if data.shuffle else None
    tokenizer = Tokenizer(config.policy.tokenizer, model.architecture.vocab_size, tools, longest)
    readers = {name: reader_for(tokenizer, environment.toolbox) for name, environment in environments.items()}
    forms = list(splits.one_of_each_form())
    tokenizer.require_shown(forms)
    prompts = PromptStream(splits.train, tokenizer.encode, longest, grpo.max_num_epochs, seed, splits.mix)
    validation, overlong = validation_prompts(
        splits.validation, tokenizer.encode, longest, grpo.max_val_samples or None
    )
    used = Counter(example.dataset for example in [*(prompt.example for prompt in validation), *overlong])
    if used.total() < len(splits.validation):
        sizes = zip(data.validation_names, splits.validation.sizes, strict=True)
        shares = ", ".join(f"{used[name]} of {size} prompts of {name}" for name, size in sizes)
        logger.info("Validation uses %s (grpo.max_val_samples).", shares)
    stop_tokens = stop_tokens_of(config, model, tokenizer)
    scorers = [RewardModelScorer(config, planned, tools, forms) for planned in plan_reward_models(config, trains)]
    for scorer in scorers:
        for name in scorer.planned.environments:
            environments[name].reward_model = scorer
    agents = {name: Agent(name, config, tokenizer, stop_tokens) for name in config.agents if name in environments}
    return Inputs(
        tokenizer, stop_tokens, environments, readers, splits.train, prompts, validation, overlong, scorers, agents
    )
