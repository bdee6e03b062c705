"""What the chat template is given."""

import json

import pandas
import pytest

from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import UserError
from tests.unit.data.test_examples import load, write_lines


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, **more):
    return {"type": "function", "function": {"name": name, **more}}


Q, CALL = say("user", "q"), {"function": {"name": "f", "arguments": {"x": 1}}}
CALLING = [Q, say("assistant", "", tool_calls=[CALL]), say("tool", "2")]


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **source: load(write_lines(tmp_path / "a.jsonl", rows), **source)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ([say("user", [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}])], [say("user", "a b")]),
        ([Q, say("assistant", None, tool_calls=[CALL]), say("tool", 2)], CALLING),
        (
            [
                Q,
                {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]},
                CALLING[2],
            ],
            CALLING,
        ),
        ([say("user", "q", tool_calls=None, name=None)], [Q]),
        (json.dumps([Q]), [Q]),
        (repr([Q]), [Q]),
        ([say("Human", "q")], [Q]),
        ('[{"role": "admin"}]', [say("user", '[{"role": "admin"}]')]),
        (f"{[Q]} is in what format?", [say("user", f"{[Q]} is in what format?")]),
    ],
)
def test_a_chat_in_any_spelling(read, written, meant):
    assert read({"input": written, "output": "1"}).train[0].messages == meant


@pytest.mark.parametrize("role", ["assistant", "Assistant", " ASSISTANT", "gpt"])
def test_a_last_assistant_message_is_the_gold(read, role):
    (example,) = read({"messages": [Q, say(role, "4")], "level": 3}).train
    assert (example.messages, example.gold, example.row["level"]) == ([Q], "4", 3)


def test_a_chat_that_went_from_parquet_through_pandas_to_csv(tmp_path):
    chat = [say("system", "a\nb"), Q]
    pandas.DataFrame([{"prompt": chat, "reward_model": {"ground_truth": "04"}}]).to_parquet(tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")
    (example,) = load(tmp_path / "a.csv", dataset_name="DAPOMath17K").train
    assert (example.messages, example.gold) == (chat, "04")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input": [say("user", [{"type": "image_url", "image_url": "a.png"}])]}, "a part of a message is not text"),
        ({"input": [say("user", None)]}, "neither text nor messages"),
        ({"input": [say([], "q")]}, "neither text nor messages"),
        ({"input": [say("assistant", "4")]}, "the prompt is empty"),
        ({"input": '[{"from": "human", "value": "q"}]'}, "neither text nor messages"),
        ({"input": '[{"role": "user", "content": "a "b"}]'}, "the chat cannot be read"),
        ({"input": "q", "tools": [{"type": "function"}]}, "a tool has no name"),
    ],
)
def test_what_cannot_be_read_is_named(read, row, expected):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{expected}"):
        read(row | {"output": "1"})


def test_there_is_one_system_message_and_it_comes_first(read, tmp_path):
    (tmp_path / "s.txt").write_text("Be brief.\n")
    rows = [{"input": [say("system", f"s{n}"), say("user", f"q{n}")], "output": n} for n in (1, 2)]
    shot, asked = [say("user", "q1"), say("assistant", "1")], say("user", "q2")
    assert read(*rows, num_shots=1).train[0].messages == [say("system", "s2"), *shot, asked]
    with_file = read(*rows, system_prompt_file=str(tmp_path / "s.txt")).train[1]
    assert with_file.messages == [say("system", "Be brief.\n\ns2"), asked]


def test_a_rows_tools_reach_the_prompt_after_the_environments(read):
    tools = [tool("f", description="the row's"), tool("g")]
    own, names = read(*({"input": "q", "output": 1, "tools": column} for column in (tools, ["saw"]))).train
    tokenizer = Tokenizer(TokenizerConfig(name="bytes"), 300, {"math": [tool("f")]})
    assert tokenizer.hf.decode(tokenizer.encode(own)).startswith(f"tools: {json.dumps([tool('f'), tool('g')])}\n")
    assert names.tools is None and names.row["tools"] == ["saw"]


TEMPLATE = """{% for m in messages %}
{{ raise_exception('System message must be first') if m.role == 'system' and not loop.first }}
{{ m.content if m.role in ('system', 'user') }}{% endfor %}"""


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input": "q", "tools": [tool("f")]}, "leaves out the tools of .*a.jsonl:3"),
        ({"input": [say("usr", "a"), Q]}, "leaves out the message of .*a.jsonl:3 whose role is 'usr'"),
        ({"input": [Q, say("system", "a"), Q]}, "failed on .*a.jsonl:3: System message must be first"),
    ],
)
def test_a_row_that_the_template_would_cut_or_fail_on_is_refused_at_the_start(read, row, expected):
    tokenizer = Tokenizer(TokenizerConfig(name="bytes", chat_template=TEMPLATE), 300)
    rows = [own | {"output": 1} for own in ({"input": "a"}, {"input": [say("system", "s"), Q]}, row)]
    tokenizer.require_shown(read(*rows[:2]).one_of_each_form())
    with pytest.raises(UserError, match=expected):
        tokenizer.require_shown(read(*rows).one_of_each_form())
