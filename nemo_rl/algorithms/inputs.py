"""Everything that a run reads before a worker starts, so that a mistake in any of it costs seconds."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.data.examples import Example, load_examples
from nemo_rl.data.prompts import Prompt, PromptStream
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.environment import Environment
from nemo_rl.environments.tool_calls import Reader, reader_for
from nemo_rl.models.model import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]
    environments: dict[str, Environment]
    call_readers: dict[str, Reader]  # by environment
    examples: list[Example]
    prompts: PromptStream
    validation: list[Prompt]

    def last_step(self, config: Config) -> int:
        """At the latest: dropped prompts and dynamic sampling use the data up sooner."""
        draws = math.ceil(self.prompts.remaining / config.grpo.prompts_per_round)
        return min(config.grpo.max_num_steps, draws)


def read_inputs(config: Config, model: Model, closing: ExitStack) -> Inputs:
    grpo, data = config.grpo, config.data
    environments = {}
    for name in data.environments:
        environments[name] = Environment(name, config.env[name], config.cluster.heartbeat_timeout_s)
        closing.callback(environments[name].close)

    splits = load_examples(config)
    for warning in splits.warnings():
        logger.warning("%s", warning.cause)
    for key in ("val_at_start", "val_at_end", "stop_at_validation_metric"):
        if getattr(grpo, key) and not splits.validation:
            remedy = "Set data.validation, or data.train.split_validation_size."
            raise refuse(f"grpo.{key}", "There is no validation data.", remedy)

    tools = {name: environment.toolbox.schemas for name, environment in environments.items()}
    tokenizer = Tokenizer(config.policy.tokenizer, model.architecture.vocab_size, tools)
    readers = {name: reader_for(tokenizer, environment.toolbox) for name, environment in environments.items()}
    longest, seed = config.longest_prompt, grpo.seed if data.shuffle else None
    prompts = PromptStream(splits.train, tokenizer.encode, longest, grpo.max_num_epochs, seed, splits.mix)
    # Shuffled, so that a sample of it draws on every validation set.
    held_out = PromptStream(splits.validation, tokenizer.encode, longest, shuffle_seed=0)
    validation = held_out.take(grpo.max_val_samples or len(splits.validation))
    if held_out.remaining:
        logger.info("Validation uses %d of %d prompts (grpo.max_val_samples).", len(validation), len(splits.validation))
    stop_tokens = stop_tokens_of(config, model, tokenizer)
    return Inputs(tokenizer, stop_tokens, environments, readers, splits.train, prompts, validation)


def stop_tokens_of(config: Config, model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    if (chosen := config.policy.generation.stop_token_ids) is not None:
        return chosen
    return tuple(token for token in dict.fromkeys([*model.end_tokens, tokenizer.hf.eos_token_id]) if token is not None)
