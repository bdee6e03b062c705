"""An agent's session around a real chat template, with an engine that says what it is told to."""

import asyncio
import importlib.util
import zlib
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nemo_rl.agents.chat import ChatRequest
from nemo_rl.agents.tokens.session import TokenSession
from nemo_rl.agents.tokens.settings import SessionSettings
from nemo_rl.agents.tokens.template import Template
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.responses import ResponseParser
from nemo_rl.records.replay import KeptSets, Replay
from nemo_rl.records.sampling import Completion, Sampling
from tests.support.chat_templates import encoder_for

PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "."} for key in "ab"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": PARAMETERS}}
    for name in ("add", "read")
]
SETTINGS = SessionSettings("env.agent", Sampling(), Sampling(), 500, 50_000, 1_000_000)
STOPS = {
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "llama": ["<|eot_id|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "qwen2_5_base": ["<|endoftext|>"],
    "": ["<|im_end|>"],
}
# No package has Kimi's template. This one has its habit of numbering calls through the whole chat.
KIMI = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:"
    "{{ '## Return of ' ~ m.tool_call_id ~ '\n' if m.role == 'tool' }}{{ m.content }}{% if m.tool_calls %}"
    "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    "{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>"
    "{% endfor %}{{ '<|turn|>assistant:' if add_generation_prompt }}"
)


@cache
def template_of(name, **variables):
    """`name` is one of the templates in trl's package, or a template itself."""
    file = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    text = KIMI if name == "kimi" else name if "{" in name else file.read_text()
    stops = next(stops for start, stops in STOPS.items() if name.startswith(start))
    with TemporaryDirectory() as folder:
        encoder_for(folder, text, stops)
        tokenizer = Tokenizer(TokenizerConfig(name=folder, chat_template_kwargs=variables), None)
    return Template(tokenizer, tokenizer.hf.convert_tokens_to_ids(stops)), ResponseParser(tokenizer)


def experts_of(tokens):
    """They depend on the whole path, so a token that is given another path's is noticed."""
    return (np.cumsum(tokens * np.arange(1, len(tokens) + 1))[:, None, None] + np.arange(2)).astype(np.uint16)


class Episode:
    """`served` has each request and its completion. A completion's log-probabilities are its number in there."""

    def __init__(self, name="qwen2_5", variables=None, seed=0, **settings):
        self.template, parser = template_of(name, **variables or {})
        self.hf, self.served, self.script = self.template.tokenizer.hf, [], []
        self.session = TokenSession(self.template, parser, replace(SETTINGS, **settings), seed, self._engine)

    async def call(self, messages, says, delay=0, **options):
        """`says` is a text, or a list of texts that are tokenised apart."""
        self.script.append((says, delay))
        return await self.session.complete(ChatRequest(messages, **options))

    def ask(self, messages, says="Yes.<|im_end|>", **options):
        return asyncio.run(self.call(messages, says, **options))

    @property
    def context(self):
        return self.hf.decode(self.served[-1][0].prompt)

    def trajectory(self):
        """After checking that each trained token has the context, the values and the choices that the engine had."""
        t = copy(self.session).trajectory(7)  # the session itself may go on
        tokens, parents = np.concatenate([t.prompt, t.response]), np.arange(len(t.prompt) + len(t.response)) - 1
        for branch in t.branches:
            assert branch.parent < branch.start >= len(t.prompt) and branch.reason
            parents[branch.start] = branch.parent
        labels = len(t.prompt) + np.flatnonzero(t.loss_mask)
        assert len(labels) == len(t.logprobs) and (t.versions == -t.logprobs).all()
        assert len(t.replay.routed_experts) == len(tokens) - 1 and (np.diff(t.replay.routed_experts, axis=2) != 0).all()
        on_a_path = set()
        for number in set(t.versions.tolist()):
            (request, completion), own = self.served[number], labels[t.versions == number].tolist()
            path = [own[-1]]
            while parents[path[-1]] >= 0:
                path.append(int(parents[path[-1]]))
            path.reverse()
            assert tokens[path].tolist() == [*request.prompt.tolist(), *completion.tokens.tolist()]
            assert path[len(request.prompt) :] == own
            assert (t.replay.routed_experts[path[:-1]] == completion.replay.routed_experts).all()
            assert (t.replay.selections[path[:-1]] == completion.replay.selections).all()
            assert np.array_equal(
                t.replay.kept_sets.at(t.versions == number).tokens, completion.replay.kept_sets.tokens
            )
            on_a_path.update(path)
        assert len(on_a_path) == len(tokens)
        return t

    async def _engine(self, request):
        says, delay = self.script.pop()
        for _ in range(delay):
            await asyncio.sleep(0)
        says = says(request) if callable(says) else says
        whole = [token for part in ([says] if isinstance(says, str) else says) for token in self.encode(part)]
        tokens, number = np.array(whole[: request.max_new_tokens], np.int32), len(self.served)
        reason = "stop" if len(tokens) == len(whole) else "length"
        logprobs, versions = np.full(len(tokens), -number, np.float32), np.full(len(tokens), number, np.int32)
        experts = experts_of(np.concatenate([request.prompt, tokens[:-1]]))
        selections = np.array([row.tobytes() for row in experts], object)
        sets = KeptSets.of([np.r_[token, -np.arange(number % 3)] for token in tokens])
        replay = Replay(experts, selections, sets)
        self.served.append((request, Completion(tokens, logprobs, reason, versions, replay)))
        return self.served[-1][1]

    def encode(self, text):
        return self.hf.encode(text, add_special_tokens=False)


def says(role, content, **others):
    return {"role": role, "content": content, **others}


def echoed(response, with_reasoning=True):
    """The response as a client sends it back."""
    message = says("assistant", response.content)
    if response.reasoning and with_reasoning:
        message["reasoning_content"] = response.reasoning
    if response.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in response.tool_calls
        ]
    return message


def results(message):
    return [says("tool", f"R{zlib.crc32(repr(c).encode())}", tool_call_id=c["id"]) for c in message["tool_calls"]]
