"""Rollouts in this process, with real environments and an engine that says what it is told to."""

import asyncio
from contextlib import ExitStack

import numpy as np

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.examples import Example
from nemo_rl.data.prompts import PromptStream
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.environment import Environment
from nemo_rl.environments.tool_calls import reader_for
from nemo_rl.records.sampling import Completion, Sampling
from nemo_rl.rollout.episodes import EpisodeSettings
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.rollouts import Rollouts
from nemo_rl.tracking.timer import Timer


class Speaker:
    """`speak` gets the text so far."""

    def __init__(self, speak, tokenizer):
        self.speak, self.hf, self.requests = speak, tokenizer.hf, []

    async def generate(self, request, affinity):
        self.requests.append(request)
        text = self.speak(self.hf.decode(request.prompt))
        tokens = np.array([*self.hf.encode(text), self.hf.eos_token_id], np.int32)[: request.max_new_tokens]
        reason = "stop" if tokens[-1] == self.hf.eos_token_id else "length"
        return Completion(tokens, -tokens.astype(np.float32), reason, 0 * tokens, text=text)


def with_rollouts(work, engines, prompts, env, gold=None, row=None, template=None, vocabulary=None, **settings):
    """`engines` is made from the tokenizer, and `work` from the stream of prompts and the rollouts."""
    with ExitStack() as closing:
        environment = Environment("mine", EnvConfig(**{"num_workers": 1} | env), inline=settings.pop("inline", False))
        closing.callback(environment.close)
        config = TokenizerConfig(name="bytes", chat_template=template)
        tokenizer = Tokenizer(config, vocabulary, {"mine": environment.toolbox.schemas})
        is_chat = settings.pop("is_chat", False)
        examples = [
            Example([{"role": "user", "content": text}], gold, row or {"level": 3}, text, "mine", None, "set", is_chat)
            for text in prompts
        ]
        settings = {"group_size": 1, "max_new_tokens": 999, "max_total_tokens": 9999, "max_turns": 1} | settings
        stream = PromptStream(examples, tokenizer.encode, settings["max_total_tokens"] - 1)
        readers = {"mine": reader_for(tokenizer, environment.toolbox)}
        inputs = Inputs(tokenizer, (), {"mine": environment}, readers, examples, stream, [])
        size = settings.pop("group_size")
        rollouts = Rollouts(engines(tokenizer), inputs, EpisodeSettings(Sampling(), **settings), size, (0, 0), Timer())
        return asyncio.run(work(stream, rollouts))


def episodes(speak, prompts, env, **settings):
    """A trajectory for each prompt, and the engine."""

    async def work(stream, rollouts):
        groups = await rollouts.collect(stream.take(len(prompts)))
        return [group.trajectories[0] for group in groups], rollouts.engines

    return with_rollouts(work, lambda tokenizer: Speaker(speak, tokenizer), prompts, env, **settings)


def group_of(responses, env, **settings):
    """One prompt's group, whose turns are `responses`. The rewards run in this process unless `inline` is false."""

    async def work(stream, rollouts):
        return (await rollouts.collect(stream.take(1)))[0]

    said = iter(responses)
    settings = {"group_size": len(responses), "inline": True} | settings
    return with_rollouts(work, lambda tokenizer: Speaker(lambda _: next(said), tokenizer), ["q"], env, **settings)
