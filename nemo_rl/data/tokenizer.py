"""The tokenizer and its chat template."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.chats import Message, Schemas, tool_name
from nemo_rl.data.dataset import Example
from nemo_rl.data.files import read_text
from nemo_rl.data.tokenizer_files import load_tokenizer
from nemo_rl.planning.teachers import Teacher
from nemo_rl.records.trajectory import Tokens

logger = logging.getLogger(__name__)

_KEY = "policy.tokenizer"
PASSTHROUGH = "passthrough"
_PASSTHROUGH_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_QUESTION, _ANSWER, _REPLY = "THE-QUESTION", "THE-ANSWER", "THE-REPLY"
MAX_WHOLE_CHARACTERS = 1 << 18


class Tokenizer:
    def __init__(
        self,
        config: TokenizerConfig,
        model_vocab_size: int | None,
        tools: Mapping[str, Schemas] | None = None,
        longest_prompt: int | None = None,
        needs_template: bool = True,  # otherwise, having none means passthrough
    ) -> None:
        """`tools` holds each environment's tool schemas, by its name."""
        self._tools, self.longest_prompt = tools or {}, longest_prompt
        self.hf = load_tokenizer(config, model_vocab_size)
        self.size = len(self.hf)
        self._added_tokens, self._shown_roles = set(self.hf.added_tokens_decoder), set[str]()
        if model_vocab_size and self.size > model_vocab_size:
            cause = f"It has {self.size} tokens, and the model only {model_vocab_size}."
            raise refuse(f"{_KEY}.name", cause, "Use the model's own tokenizer.")
        self.is_passthrough = config.chat_template == PASSTHROUGH
        if config.chat_template not in (None, "", "default", PASSTHROUGH):
            self.hf.chat_template = _read_template(str(config.chat_template))
        if not self.hf.chat_template and not self.is_passthrough:
            if needs_template:
                remedy = f"Give one as {_KEY}.chat_template, or set that to {PASSTHROUGH} to join the messages' texts."
                raise refuse(f"{_KEY}.name", "It has no chat template.", remedy)
            logger.info("%s has no chat template, so the messages' texts are joined as they are.", config.name)
            self.is_passthrough = True
        if self.is_passthrough:
            self.hf.chat_template = "{{ bos_token }}" * bool(self.usual_bos) + _PASSTHROUGH_TEMPLATE
        self._template_kwargs = config.chat_template_kwargs or {}
        for name in self._template_kwargs:
            if name not in str(self.hf.chat_template):
                key = f"{_KEY}.chat_template_kwargs.{name}"
                raise refuse(key, f"The chat template never uses {name}.", "Check its spelling, or remove it.")

    @cached_property
    def usual_bos(self) -> str:
        """The BOS token, if the tokenizer starts plain text with it."""
        return str(self.hf.bos_token) if self.hf.encode("a")[:1] == [self.hf.bos_token_id] else ""

    def require_same_as(self, teacher: Teacher, model_vocab_size: int | None) -> None:
        """Each id must be the same token for both. Their templates may differ, as the teacher is given ids."""
        with teacher.naming_its_keys():
            tokenizers = self.hf, load_tokenizer(teacher.config.tokenizer, model_vocab_size)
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
        return self.tokens_of(self.render(example.messages, self._tools_of(example), example.place), example.place)

    def tokens_of(self, text: str, place: str, may_be_empty: bool = False) -> Tokens:
        tokens = self.at_most_about(self.longest_prompt, text, place)
        if not len(tokens) and not may_be_empty:
            raise refuse(f"{_KEY}.chat_template", f"It renders {place} as nothing.", "Correct the template.")
        return tokens

    def at_most_about(self, limit: int | None, text: str, place: str) -> Tokens:
        """The text's tokens. A huge text is cut short, at a length that is still too long to be used."""
        size = MAX_WHOLE_CHARACTERS
        while limit and size < len(text):
            if len(tokens := self._tokens(text[:size], place)) > 2 * limit + 256:
                return tokens
            size *= 2
        return self._tokens(text, place)

    def require_shown(self, examples: Iterable[Example]) -> None:
        """Refuses a chat template that silently leaves out one of the examples' roles, or their tools."""
        for example in examples:
            tools, place = self._tools_of(example), example.place
            messages = [message | {"content": message["content"][:1000]} for message in example.messages]
            text = self.render(messages, tools, place)
            if example.tools and text == self.render(messages, None, place):
                remedy = "Use a template that shows tools, or rename that column."
                raise refuse(f"{_KEY}.chat_template", f"It leaves out the tools of {place}.", remedy)
            last = {message["role"]: index for index, message in enumerate(messages) if message["role"] != "assistant"}
            for role, index in last.items():
                changed = [*messages[:index], messages[index] | {"content": _REPLY}, *messages[index + 1 :]]
                if text == self.render(changed, tools, place):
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

    def _after_a_response(self, messages: Sequence[Message], env_name: str) -> str:
        chat = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}, *messages]
        return self.render(chat, self._tools.get(env_name), f"a reply of env.{env_name}").partition(_ANSWER)[2]

    def render(
        self, messages: Sequence[Message], tools: Schemas | None, place: str, add_generation_prompt: bool = True
    ) -> str:
        settings = {"tools": tools or None, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        with _failing_on(place):
            return str(self.hf.apply_chat_template(messages, **settings | self._template_kwargs))

    def _tokens(self, text: str, place: str = "an environment's reply") -> Tokens:
        """The template has placed every special token, so the tokenizer adds no second BOS."""
        with _failing_on(place):
            if not self.hf.is_fast:
                return np.array(self.hf.encode(text, add_special_tokens=False, verbose=False), np.int32)
            backend = self.hf.backend_tokenizer  # transformers would spend a third of the time on offsets
            backend.no_truncation()
            backend.no_padding()
            return np.array(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)


@contextmanager
def _failing_on(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise anything, and the Rust tokenizer raises bare Exception
        cause = f"The chat template or the tokenizer failed on {place}: {error}."
        raise refuse(f"{_KEY}.chat_template", cause, "Correct the template, or that row.") from None


def _read_template(text: str) -> str:
    if text.endswith(".jinja"):
        return read_text(locate(text))
    if "messages" not in text:
        raise refuse(f"{_KEY}.chat_template", "It never uses `messages`.", "Give a Jinja template or a .jinja file.")
    return text
