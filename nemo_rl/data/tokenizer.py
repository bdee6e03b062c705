"""The tokenizer and its chat template."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.chats import Message, Schemas, tool_name
from nemo_rl.data.dataset import Example
from nemo_rl.data.files import read_text
from nemo_rl.models.hub import fetch
from nemo_rl.planning.teachers import Teacher
from nemo_rl.records.trajectory import Tokens

_FILES = ["config.json", "tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "*.jinja"]
_KEY = "policy.tokenizer"
_PLAIN_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "\n\n{% endfor %}assistant: "
)
_QUESTION, _ANSWER, _REPLY = "THE-QUESTION", "THE-ANSWER", "THE-REPLY"
MAX_WHOLE_CHARACTERS = 1 << 18


class Tokenizer:
    def __init__(
        self,
        config: TokenizerConfig,
        model_vocab_size: int | None,
        tools: Mapping[str, Schemas] | None = None,
        longest_prompt: int | None = None,
    ) -> None:
        """`tools` holds each environment's tool schemas, by its name."""
        self._tools, self._longest_prompt = tools or {}, longest_prompt
        self.hf = _load(config, model_vocab_size)
        self.size = len(self.hf)
        self._added_tokens, self._shown_roles = set(self.hf.added_tokens_decoder), set[str]()
        if model_vocab_size and self.size > model_vocab_size:
            cause = f"It has {self.size} tokens, and the model only {model_vocab_size}."
            raise refuse(f"{_KEY}.name", cause, "Use the model's own tokenizer.")
        if config.chat_template:
            self.hf.chat_template = _read_template(config.chat_template)
        if not self.hf.chat_template:
            raise refuse(f"{_KEY}.name", "It has no chat template.", f"Give one as {_KEY}.chat_template.")
        self._template_kwargs = config.chat_template_kwargs or {}
        for name in self._template_kwargs:
            if name not in str(self.hf.chat_template):
                key = f"{_KEY}.chat_template_kwargs.{name}"
                raise refuse(key, f"The chat template never uses {name}.", "Check its spelling, or remove it.")

    def require_same_as(self, teacher: Teacher, model_vocab_size: int | None) -> None:
        """Each id must be the same token for both. Their templates may differ, as the teacher is given ids."""
        with teacher.naming_its_keys():
            tokenizers = self.hf, _load(teacher.config.tokenizer, model_vocab_size)
            ours, theirs = ({index: token for token, index in hf.get_vocab().items()} for hf in tokenizers)
            if differing := sorted(index for index in ours | theirs if ours.get(index) != theirs.get(index)):
                first = differing[0]
                our_token, their_token = (repr(ids[first]) if first in ids else "unused" for ids in (ours, theirs))
                cause = (
                    f"Refused: the teacher's tokenizer differs from the policy's in {len(differing)} token(s). "
                    f"Id {first} is {their_token} for the teacher, and {our_token} for the policy."
                )
                raise refuse("policy.model_name", cause, "Use a teacher with the policy's tokenizer.")

    def encode(self, example: Example) -> Tokens:
        """The prompt's tokens. A huge prompt is cut short, at a length that is still too long to be used."""
        text, size = self._render(example.messages, self._tools_of(example), example.place), MAX_WHOLE_CHARACTERS
        while self._longest_prompt and size < len(text):
            if len(tokens := self._tokens(text[:size], example.place)) > 2 * self._longest_prompt:
                return tokens
            size *= 2
        tokens = self._tokens(text, example.place)
        if not len(tokens):
            raise refuse(f"{_KEY}.chat_template", f"It renders {example.place} as nothing.", "Correct the template.")
        return tokens

    def require_shown(self, examples: Iterable[Example]) -> None:
        """Refuses a chat template that silently leaves out one of the examples' roles, or their tools."""
        for example in examples:
            tools, place = self._tools_of(example), example.place
            messages = [message | {"content": message["content"][:1000]} for message in example.messages]
            text = self._render(messages, tools, place)
            if example.tools and text == self._render(messages, None, place):
                remedy = "Use a template that shows tools, or rename that column."
                raise refuse(f"{_KEY}.chat_template", f"It leaves out the tools of {place}.", remedy)
            last = {message["role"]: index for index, message in enumerate(messages) if message["role"] != "assistant"}
            for role, index in last.items():
                changed = [*messages[:index], messages[index] | {"content": _REPLY}, *messages[index + 1 :]]
                if text == self._render(changed, tools, place):
                    cause = f"It leaves out the message of {place} whose role is {role!r}."
                    raise refuse(f"{_KEY}.chat_template", cause, "Use another role, or a template that shows that one.")

    def _tools_of(self, example: Example) -> Schemas:
        """The environment's tools and the row's. The environment's schema wins, as calls are checked against it."""
        tools = self._tools.get(example.env_name, [])
        return tools + [tool for tool in example.tools or () if tool_name(tool) not in map(tool_name, tools)]

    def between_turns(self, last_token: int, messages: Sequence[Message], env_name: str) -> Tokens:
        """What the template puts between a response and the next. The responses themselves are never rendered again."""
        if all(message["role"] == "environment" for message in messages):  # as in NeMo-RL, that is bare text
            return self._tokens("".join(message["content"] for message in messages))
        for role in {message["role"] for message in messages} - self._shown_roles:
            if _REPLY not in self._after_a_response([{"role": role, "name": "f", "content": _REPLY}], env_name):
                cause = f"It leaves out earlier responses, or the messages of env.{env_name} whose role is {role}."
                raise refuse(f"{_KEY}.chat_template", cause, "Use another role, or a template that shows that one.")
            self._shown_roles.add(role)
        tokens = self._tokens(self._after_a_response(messages, env_name))
        has_ended_its_turn = last_token in self._added_tokens and tokens[:1].tolist() == [last_token]
        return tokens[1:] if has_ended_its_turn else tokens

    def as_the_model_calls(self, name: str, arguments: dict[str, Any], tools: Schemas) -> str:
        """The text that an engine would return for that call, with the template's words around it."""
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        answer: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        chat = self._render([{"role": "user", "content": _QUESTION}, answer], tools, "a tool call")
        text = chat.rpartition(_QUESTION)[2]
        return str(self.hf.decode(self._tokens(text).tolist(), skip_special_tokens=True))

    def _after_a_response(self, messages: Sequence[Message], env_name: str) -> str:
        chat = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}, *messages]
        return self._render(chat, self._tools.get(env_name), f"a reply of env.{env_name}").partition(_ANSWER)[2]

    def _render(self, messages: Sequence[Message], tools: Schemas | None, place: str) -> str:
        settings = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
        with _failing_on(place):
            return str(self.hf.apply_chat_template(messages, **settings | self._template_kwargs))

    def _tokens(self, text: str, place: str = "an environment's reply") -> Tokens:
        """The template has placed every special token, so the tokenizer adds no second BOS."""
        with _failing_on(place):
            return np.array(self.hf.encode(text, add_special_tokens=False, verbose=False), np.int32)


@contextmanager
def _failing_on(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise anything, and the Rust tokenizer raises bare Exception
        cause = f"The chat template or the tokenizer failed on {place}: {error}."
        raise refuse(f"{_KEY}.chat_template", cause, "Correct the template, or that row.") from None


def _load(config: TokenizerConfig, model_vocab_size: int | None) -> Any:
    name, runs_its_code = config.name, config.trust_remote_code
    if name == "bytes":
        return _byte_tokenizer(model_vocab_size or 0)
    folder = fetch(name, f"{_KEY}.name", _FILES + ["*.py", "*.model"] * runs_its_code)
    remedy = f"Name a tokenizer with {_KEY}.name; `bytes` suits random weights."
    if not any(folder.glob("tokenizer*")):  # transformers would make an empty one from config.json
        raise refuse(f"{_KEY}.name", f"{name} has no tokenizer files.", remedy)
    blank = {"config": PreTrainedConfig()} if runs_its_code else {}  # or the model's own config class would run too
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=runs_its_code, **blank)
    except (OSError, ValueError, KeyError, ImportError) as error:
        if "trust_remote_code" in str(error):
            remedy = f"Read that code, and set {_KEY}.trust_remote_code to true."
        raise refuse(f"{_KEY}.name", f"It cannot be loaded: {str(error).splitlines()[0]}", remedy) from None


def _read_template(text: str) -> str:
    if text.endswith(".jinja"):
        return read_text(locate(text))
    if "messages" not in text:
        raise refuse(f"{_KEY}.chat_template", "It never uses `messages`.", "Give a Jinja template or a .jinja file.")
    return text


def _byte_tokenizer(size: int) -> Any:
    """A token for each byte. Numbered words fill the rest, since random weights sample every id."""
    vocabulary = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary += [f"Ġ{number}" for number in range(len(vocabulary), size)]
    backend = Backend(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<eos>", eos_token="<eos>", chat_template=_PLAIN_TEMPLATE
    )
