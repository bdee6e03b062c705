"""Responses as real chat templates write them, which trl's package holds, are parsed back into their messages."""

import importlib.util
import json
import random
import runpy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.dialects import Dialect
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.attempt import ToolCall
from nemo_rl.environments.responses import MAX_REGIONS, ResponseParser
from nemo_rl.environments.tool_calls import reader_for
from nemo_rl.environments.tools import Toolbox
from nemo_rl.errors import UserError
from tests.support.chat_templates import conversation, encoder_for, trained_turns

GLM, END = ("<|endoftext|>", "<|user|>", "<|observation|>"), ("<|im_end|>",)
DEEPSEEK = ("<\uff5cend\u2581of\u2581sentence\uff5c>",)
# Stop tokens, whether there is reasoning, and the most calls in a turn.
FAMILIES = {
    **dict.fromkeys(["glm4moe", "glm4_7", "glm5", "glm5_1", "glm5_2"], (GLM, True, 3)),
    **dict.fromkeys(["qwen3", "qwen3_5_think", "qwen3_6"], (END, True, 3)),
    **dict.fromkeys(["qwen2_5", "qwen3_coder", "kimi"], (END, False, 3)),
    **dict.fromkeys(["llama3_1", "llama3_2"], (("<|eot_id|>",), False, 1)),
    **dict.fromkeys(["deepseekv3_v4", "deepseekv3_v5", "deepseekv3_v6"], (DEEPSEEK, False, 3)),
    "deepseekv3_v2": (DEEPSEEK, True, 3),
    "gptoss": (("<|return|>", "<|call|>"), True, 1),
}
# No package has a template for Kimi or DeepSeek-V3.2. These write calls as vLLM describes them.
CHAT = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}<|im_end|>"
CHAT += "{% endfor %}{{ '<|turn|>assistant:' if add_generation_prompt }}"
OURS = {
    "kimi": "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>",
    "dsml": '{% for c in m.tool_calls %}<DSMLinvoke name="{{ c.function.name }}">'
    '{% for k, v in c.function.arguments.items() %}<DSMLparameter name="{{ k }}" string="{{ v is string | tojson }}">'
    "{{ v }}</DSMLparameter>{% endfor %}</DSMLinvoke>{% endfor %}".replace("DSML", "\uff5cDSML\uff5c"),
}
TYPES = {"s": "string", "i": "integer", "x": "number", "b": "boolean", "l": "array", "o": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "."} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": PARAMETERS}}
    for name in ("get_time", "files.read-all")
]
PIECES = ["7", "true", "None", " ", "\n", '"', "'", "\\", "{", "}", "[1]", "<b>", "é", "漢", "😀", " to=", "```", "a"]
ASKING = {"role": "user", "content": "Q"}


def installed(package):
    return Path(importlib.util.find_spec(package).origin).parent


@cache
def family(name):
    file = installed("trl") / "chat_templates" / f"{name}.jinja"
    template = CHAT.replace("CALLS", OURS[name]) if name in OURS else file.read_text()
    with TemporaryDirectory() as folder:
        encoder, _ = encoder_for(folder, template, list(FAMILIES.get(name, [DEEPSEEK + END])[0]))
        tokenizer = Tokenizer(TokenizerConfig(name=folder), None)
    return ResponseParser(tokenizer), encoder, tokenizer


def sampled(name, calls=(), content="", reasoning=""):
    """The context, and the text that SFT would teach for that message."""
    _, encoder, tokenizer = family(name)
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    message["tool_calls"] = [{"type": "function", "function": vars(call)} for call in calls]
    ((context, text),) = trained_turns(tokenizer.hf, encoder.encode(conversation([ASKING, message], TOOLS)))
    return np.array(context), text


def parse(name, context, text, tools=TOOLS):
    parser, _, tokenizer = family(name)
    return parser.parse(np.array(tokenizer.hf.encode(text, add_special_tokens=False)), np.array(context), tools)


def random_calls(rng, most):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))

    def call():
        values = {"s": text(), "i": rng.randrange(-9, 10**20), "x": rng.random(), "b": rng.random() < 0.5}
        values |= {"l": [text(), None, True, [1.5]], "o": {text(): {"k": [False, text()]}}}
        return ToolCall(rng.choice(TOOLS)["function"]["name"], dict(rng.sample(list(values.items()), rng.randrange(7))))

    return [call() for _ in range(rng.randint(1, most))]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_message_comes_back_from_its_template(name):
    _, thinks, most = FAMILIES[name]
    rng = random.Random(name)
    reasoning = "Let me\nthink." * thinks
    for _ in range(12):
        calls = random_calls(rng, most)
        content = rng.choice(["", "One moment."]) if most > 1 else ""
        parsed = parse(name, *sampled(name, calls, content, reasoning))
        assert (parsed.content, parsed.reasoning, parsed.malformed_calls) == (content, reasoning, 0)
        assert repr(parsed.tool_calls) == repr(calls)  # 1 == True
    answer = 'Send it to=Bob as {"name": "Bob"}.'
    for tools in (TOOLS, []):
        parsed = parse(name, *sampled(name, [], answer, reasoning), tools)
        assert (parsed.content, parsed.reasoning, parsed.attempted_calls) == (answer, reasoning, [])


@pytest.mark.parametrize("name", ["glm5_2", "qwen3", "qwen3_6", "kimi", "llama3_1", "deepseekv3_v4", "gptoss"])
def test_a_call_that_is_cut_short_or_damaged_is_never_another_call(name):
    call = ToolCall("get_time", {"s": "Oslo", "i": 12})
    context, text = sampled(name, [call], reasoning="Hm." * FAMILIES[name][1])
    for end in range(len(text)):
        assert parse(name, context, text[:end]).tool_calls in ([], [call])
    for damaged in (text[: text.index("Oslo") + 4], text.replace('"i":', '"i"').replace("i<", "i").replace("=i>", "i")):
        parsed = parse(name, context, damaged)
        assert (parsed.tool_calls, parsed.malformed_calls) == ([], 1) and "Oslo" in parsed.content
    rng = random.Random(name)
    for _ in range(50):  # nothing raises
        start, end = sorted(rng.choices(range(len(text)), k=2))
        json.dumps([vars(own) for own in parse(name, context, text[:end] + text[start:]).tool_calls])


@pytest.mark.parametrize(
    "body",
    [
        "{oops",
        "[]",
        '"name"',
        '{"name": 3}',
        '{"name": ""}',
        '{"name": "f", "arguments": "{}"}',
        '{"name": "f", "parameters": {"x": 1}}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"s": "\\ud83d"}}',
        '{"name": "f", "arguments": {"l": ' + "[" * 66 + "]" * 66 + "}}",
        "[" * 20_000,
    ],
    ids=lambda body: body[:40],
)
def test_a_malformed_call_is_text_and_spoils_no_other(body):
    good, bad = '<tool_call>{"name": "f"}</tool_call>', f"<tool_call>{body}</tool_call>"
    parsed = family("qwen3")[0].parse_text(f"{good}\n{bad}\n{good}", TOOLS)
    assert [call.name for call in parsed.attempted_calls] == ["f", "", "f"]
    assert (parsed.content, parsed.malformed_calls, len(parsed.tool_calls)) == (bad, 1, 2)


@pytest.mark.parametrize("name", ["glm5_2", "qwen3", "qwen3_6", "deepseekv3_v2"])
def test_a_call_in_the_reasoning_is_not_made_and_an_argument_may_quote_its_marks(name):
    call = ToolCall("get_time", {"s": "<think> and </think>"})
    context, text = sampled(name, [ToolCall("get_time", {"s": "MARKS"})], reasoning="Hm.")
    thought, _, calling = text.partition("</think>")
    for unmade in (thought + calling, f"{thought}{calling}</think>", f"{thought}</think>{calling}</think>"):
        parsed = parse(name, context, unmade)
        assert (parsed.attempted_calls, parsed.content) == ([], "") and "MARKS" in parsed.reasoning
    assert parse(name, context, text.replace("MARKS", call.arguments["s"])).tool_calls == [call]


def test_without_tools_a_call_is_content():
    context, text = sampled("qwen3", [ToolCall("get_time", {})], reasoning="Hm.")
    parsed = parse("qwen3", context, text, [])
    assert (parsed.reasoning, parsed.attempted_calls) == ("Hm.", []) and parsed.content.startswith("<tool_call>")


def test_gpt_oss_as_the_model_writes_it_and_not_its_template():
    text = (
        "<|channel|>analysis<|message|>Call to=functions.f?<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>"
        '{"i": 1}<|call|>'
    )
    parsed = parse("gptoss", [0], text)
    assert (parsed.reasoning, parsed.content) == ("Call to=functions.f?", "Wait.")
    assert parsed.attempted_calls == [ToolCall("get_time", {"i": 1})]


def test_deepseek_v32_as_its_own_encoder_writes_it():
    encode = runpy.run_path(str(installed("vllm") / "tokenizers" / "deepseek_v32_encoding.py"))["encode_messages"]
    rng = random.Random(0)
    for _ in range(20):
        calls = random_calls(rng, 3)
        written = [{"function": {"name": call.name, "arguments": json.dumps(call.arguments)}} for call in calls]
        message = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": written}
        text = encode([ASKING, message], thinking_mode="thinking").split("<\uff5cAssistant\uff5c>")[1]
        parsed = parse("dsml", [0], text)
        assert (parsed.content, parsed.reasoning, repr(parsed.attempted_calls)) == ("Wait.", "Hm.", repr(calls))


def test_a_template_that_writes_calls_and_shows_no_tools_is_pointed_out(caplog):
    toolbox = Toolbox("mine", EnvConfig(tools=["nemo_rl.environments.calculator.calculate"]))
    calls = random_calls(random.Random(0), 1)
    text = sampled("deepseekv3_v4", calls)[1].removesuffix(DEEPSEEK[0])
    assert reader_for(family("deepseekv3")[2], toolbox)(text) == calls
    assert "Describe calculate in the system prompt" in caplog.text


def test_the_byte_tokenizer():
    tokenizer = Tokenizer(TokenizerConfig(name="bytes"), None)
    calls = random_calls(random.Random(0), 3)
    message = {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": vars(call)} for call in calls]}
    text = Dialect(tokenizer).tried([message]).split("assistant: ")[1]
    parsed = ResponseParser(tokenizer).parse(tokenizer.tokens_of(text + "<eos>", ""), np.array([5]), TOOLS)
    assert (parsed.content, parsed.attempted_calls) == ("Wait.", calls)


@pytest.mark.parametrize("name", ["smollm2", "olmo3_instruct", "llama3", "deepseekv3_v3"])
def test_a_template_without_a_known_format_is_refused_once_there_are_tools(name):
    assert parse(name, [0], "<think>Hm.</think> Yes.", []).content == "Yes."
    with pytest.raises(UserError, match="writes no tool calls, or in a format that is not known"):
        parse(name, [0], "Yes.")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/name"}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, '{"a": 1}', {"a": 1}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "number"]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": {"odd": 1}, "anyOf": 3, "$ref": "#/none/such"}, "[1]", [1]),
        (True, "True", True),
    ],
)
def test_a_bare_value_gets_the_type_of_its_schema(schema, text, value):
    definitions = {"name": {"type": "string"}, "loop": {"oneOf": [{"$ref": "#/$defs/loop"}, {"type": "object"}]}}
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}}]
    call = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert repr(family("glm5_2")[0].parse_text(call, tools).tool_calls) == repr([ToolCall("f", {"a": value})])


def test_a_response_that_is_stuck_on_a_mark_is_text():
    parser, call = family("glm5_2")[0], "<tool_call>f</tool_call>"
    assert len(parser.parse_text(call * MAX_REGIONS, TOOLS).tool_calls) == MAX_REGIONS
    parsed = parser.parse_text(call * (MAX_REGIONS + 1), TOOLS)
    assert (parsed.content, parsed.tool_calls, parsed.malformed_calls) == (call * (MAX_REGIONS + 1), [], 1)
