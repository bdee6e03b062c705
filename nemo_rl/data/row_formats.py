"""The ways in which files hold conversations and the prompts of pairs, which are known by their columns."""

from dataclasses import replace
from typing import Any

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.chats import BadRow, Message, Schemas, is_a_chat, read_tools
from nemo_rl.data.conversations import REASONING, Conversation, OfflineRow, Pair, is_blank, read_messages, without_gaps
from nemo_rl.data.pair_formats import read_pair, with_usual_columns
from nemo_rl.data.row_cells import NO_RESPONSE, UNDESIRABLE, LeftOut, RowCells
from nemo_rl.data.rows import Row, find_column, some
from nemo_rl.data.sources import NAMED
from nemo_rl.data.templates import PromptTemplate, system_prompt_of, with_system_prompt

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "input", "question", "problem", "query")
_RESPONSES = ("output", "completion", "response", "solution", "answer")


class RowReader:
    def __init__(self, source: DatasetConfig, key: str, has_pairs: bool) -> None:
        self._source, self._has_pairs = source, has_pairs
        self._system = system_prompt_of(source)
        self.template = PromptTemplate.of(source, key)
        keys = ("prompt_key",) if has_pairs else ("input_key", "chat_key")
        for name in keys:
            self.template.require_used(source, name)
        own = [NAMED[source.dataset_name]] if source.dataset_name in NAMED else []
        usual = [*_PROMPTS, "context", *_CHATS] if has_pairs else [*_CHATS, *_PROMPTS]
        chosen = [getattr(source, name) for name in keys if source.has_changed(name)]
        self._has_named_prompt = bool(chosen)
        self.prompts = chosen or [*(form.prompt for form in own if form.prompt != "input"), *usual]
        self.responses = [*(form.gold for form in own if form.gold), *_RESPONSES]
        if has_pairs or source.has_changed("output_key"):
            self.responses = [name for name in [source.chosen_key if has_pairs else source.output_key] if name]
        is_squad = source.dataset_name == "squad" and not self.template.columns
        self._systems = (
            [source.system_key] if source.system_key else ["system", "system_prompt", *["context"] * is_squad]
        )

    def read(self, row: Row, is_padded: bool, place: str) -> OfflineRow:
        cells, source = RowCells(row, is_padded), self._source
        cells = with_usual_columns(cells) if self._has_pairs else cells
        tools = without_gaps(read_tools(cells[source.tool_key])) if source.tool_key else None
        column, value = cells.first(self._systems)
        system = read_messages(value, "system", tools, column)

        def finished(prompt: list[Message], rest: list[Message]) -> Conversation:
            """Only the assistant's messages in `rest` are trained."""
            messages = prompt + rest
            asked = next(
                (n for n, message in enumerate(messages) if message["role"] not in ("system", "assistant")), -1
            )
            turns = [n for n in range(max(asked, len(prompt)), len(messages)) if _is_trained(messages[n])]
            if not turns or not all(_says_something(messages[n]) for n in turns):
                raise LeftOut(NO_RESPONSE)
            if asked < 0:
                raise BadRow("no message is the user's", "Add the prompt, or remove the row.")
            end = len(prompt) or turns[-1]
            own = [] if system == messages[:1] else system
            whole = with_system_prompt(self._system, [*own, *self.template.wrap(messages[:end]), *messages[end:]])
            trained = tuple(n + len(whole) - len(messages) for n in turns)
            return Conversation(whole, trained, tools, place, str(source.name))

        if not self._has_pairs:
            return finished(*self._conversation(cells, tools))
        _, asked = self._prompt(cells, tools)
        prompt, responses, is_plain_text = read_pair(cells, source, asked, tools)
        if not prompt:
            raise self._no_prompt(cells, "prompt_key")
        if self.template.columns and prompt != asked:
            raise BadRow("its responses hold a prompt of their own", "Use a prompt template with {}.")
        return Pair(*(replace(finished(prompt, rest), is_plain_text=is_plain_text) for rest in responses))

    def _prompt(self, cells: RowCells, tools: Schemas | None) -> tuple[str, list[Message]]:
        if self.template.columns:
            return "", [{"role": "user", "content": self.template.fill(cells.row)}]
        column, value = cells.first(self.prompts)
        if not _is_text(value) or (self._has_named_prompt and column != "instruction"):
            return column, read_messages(value, "user", tools, column)
        _, extra = self._extra(cells, column)
        asked = {"role": "user", "content": f"{value}\n\n{extra}" if extra else value}
        return column, [*_history(cells.nested("history") or [], tools), asked]

    def _extra(self, cells: RowCells, column: str) -> tuple[str, Any]:
        """What a prompt that is text refers to, such as Alpaca's input or a question's passage, and its column."""
        if column == "instruction":
            return cells.first(["input", "context"])
        is_free = column != "context" and "context" not in self._systems
        return cells.first(["context"] * (is_free and _is_text(cells["context"])))

    def unread(self, row: Row, is_padded: bool) -> list[str]:
        """The columns beside a prompt that is text whose names suggest more of the conversation, and are not read."""
        cells = RowCells(row, is_padded)
        column, value = cells.first(self.prompts)
        if self.template.columns or self._has_named_prompt or not _is_text(value):
            return []
        read = {column, self._extra(cells, column)[0], *self._systems, *self.responses}
        names = [*_PROMPTS, "context", *(() if self._has_pairs else REASONING)]
        unread = [name for name in names if name not in read and not is_blank(cells[name])]
        return [name for name in unread if str(cells[name]).strip() not in value]

    def _conversation(self, cells: RowCells, tools: Schemas | None) -> tuple[list[Message], list[Message]]:
        column, messages = self._prompt(cells, tools)
        if not messages:
            raise self._no_prompt(cells, "input_key or chat_key")
        name, response = cells.first(self.responses, may_be_blank=True)
        if name == "completion" and str(cells["label"]).strip().lower() == "false":  # as in data for KTO
            raise LeftOut(UNDESIRABLE)
        if self._source.dataset_name == "squad" and isinstance(response, list) and name == "answers.text":
            response = response[:1] and response[0]  # the others are further annotators' answers
        is_whole = column in (*_CHATS, self._source.chat_key) and messages[-1]["role"] == "assistant"
        if response is None or (is_whole and not self._source.has_changed("output_key")):
            return [], messages
        return messages, read_messages(response, "assistant", tools, name)

    def _no_prompt(self, cells: RowCells, keys: str) -> BadRow:
        cause = f"it has no prompt in {some(self.prompts, 10)}. Its columns are {some(list(cells.row), 10)}"
        if blank := find_column(self.prompts, list(cells.row)):
            cause = f"it has no prompt, as its {blank} is empty"
        return BadRow(cause, f"Fill it in, or name the prompt's column with the data set's {keys}.")


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not is_a_chat(value)


def _history(value: Any, tools: Schemas | None) -> list[Message]:
    if isinstance(value, list) and all(isinstance(own, dict) for own in value):
        return read_messages(value, "user", tools, "history")
    if not isinstance(value, list) or not all(isinstance(own, list) and len(own) == 2 for own in value):
        raise BadRow("history is not a list of [instruction, response] pairs", "Mend or rename that column.")
    return [
        {"role": role, "content": str(text)}
        for own in value
        for role, text in zip(("user", "assistant"), own, strict=True)
    ]


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})
