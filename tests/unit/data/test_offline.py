"""Conversations and preference pairs as people have them, and their order in training."""

import csv
import json

import pyarrow.parquet
import pytest

from nemo_rl.algorithms.resuming import fingerprint
from nemo_rl.config.data_conflicts import data_problems
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.encoder import Encoder
from nemo_rl.data.offline import load_offline
from nemo_rl.data.offline_stream import Encoded, RowStream, measure, validation_rows
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import UserError
from tests.unit.data import test_examples
from tests.unit.data.test_examples import said, write_lines
from tests.unit.data.test_turns import says

S, Q, A, B = says("system", "S"), says("user", "Q"), says("assistant", "A"), says("assistant", "B")


def data(path=None, validation=None, **source):
    train = source | ({"data_path": str(path)} if path else {})
    return DataConfig(train=train, validation=validation, max_input_seq_length=1)


def load(path=None, kind="conversations", **source):
    return load_offline(data(path, **source), kind, 0)


def in_each_format(folder, rows):
    rows = [row | {"id": 1} for row in rows]
    names = list(dict.fromkeys(name for row in rows for name in row))
    pyarrow.parquet.write_table(pyarrow.table({n: [row.get(n) for row in rows] for n in names}), folder / "a.parquet")
    with (folder / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = ([row.get(name, "") for name in names] for row in rows)
        csv.writer(file, delimiter=";").writerows([[name.title() for name in names], *cells])
    return [write_lines(folder / "a.jsonl", rows), folder / "a.parquet", folder / "a.csv"]


def share_gpt(**turns):
    return [{"from": role, "value": text} for role, text in turns.items()]


@pytest.mark.parametrize(
    ("row", "keys", "messages", "trained"),
    [
        ({"prompt": "Q", "messages": [S, Q, A, Q, B], "answer": "7"}, {}, [S, Q, A, Q, B], (2, 4)),
        ({"messages": [B, Q, A | {"weight": 0}, Q, B | {"weight": 1}, Q]}, {}, None, (4,)),
        (
            {"chat": [Q, A], "s": "S"},
            {"dataset_name": "openai_format", "chat_key": "chat", "system_key": "s"},
            [S, Q, A],
            (2,),
        ),
        ({"prompt": "Q", "completion": " A\n"}, {}, [Q, says("assistant", " A\n")], (1,)),
        ({"prompt": [Q, A, Q], "completion": [B]}, {}, [Q, A, Q, B], (3,)),
        ({"input": "Q", "output": 7, "answer": "B"}, {"system_prompt": "S"}, [S, Q, says("assistant", "7")], (2,)),
        ({"q": "Q", "a": {"b": "A"}}, {"input_key": "q", "output_key": "a.b"}, [Q, A], (1,)),
        ({"conversations": share_gpt(system="S", human="Q", gpt="A")}, {}, [S, Q, A], (2,)),
        ({"instruction": "Q", "input": "", "output": "A", "system": "S"}, {}, [S, Q, A], (2,)),
        (
            {"instruction": "I", "input": "J", "output": "B", "history": [["Q", "A"]]},
            {},
            [Q, A, says("user", "I\n\nJ"), B],
            (3,),
        ),
        (
            {"question": "Q", "context": "S", "answers": {"text": ["A", "B"]}},
            {"dataset_name": "squad"},
            [S, Q, A],
            (2,),
        ),
        (
            {"problem": "x", "generated_solution": "A", "expected_answer": "7"},
            {"dataset_name": "OpenMathInstruct-2", "output_key": "generated_solution", "prompt_template": "<{}>"},
            [says("user", "<x>"), A],
            (1,),
        ),
        (
            {"query": "I", "context": "J", "response": "B", "history": [["Q", "A"]]},
            {},
            [Q, A, says("user", "I\n\nJ"), B],
            (3,),
        ),
        ({"question": "Q", "context": "J", "input": "K", "answer": "A"}, {"input_key": "question"}, [Q, A], (1,)),
        ({"prompt": "Q", "history": [Q, A], "completion": "B"}, {}, [Q, A, Q, B], (3,)),
        ({"prompt": "Q", "completion": "A", "label": True}, {}, [Q, A], (1,)),
        ({"messages": [Q, A | {"train": False}, Q, B]}, {}, [Q, A | {"train": False, "weight": 0}, Q, B], (3,)),
        ({"x": "1", "y": "2", "response": "A"}, {"prompt_template": "{x}+{y}"}, [says("user", "1+2"), A], (1,)),
    ],
)
def test_a_conversation_is_known_by_its_columns(tmp_path, row, keys, messages, trained):
    for path in in_each_format(tmp_path, [row]):
        (found,) = (splits := load(path, **keys)).train
        assert (found.messages, found.trained) == (messages or row["messages"], trained)
        assert found.place.startswith(str(path)) and found.dataset == "a" and not said(splits)


def calling(name, arguments):
    return says("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def test_arrows_gaps_reach_no_template_even_through_json(tmp_path):
    def tool(name, argument):
        return {"type": "function", "function": {"name": name, "parameters": {"properties": {argument: {"type": "x"}}}}}

    rows = [
        {"messages": [Q, calling(name, {key: 1}), says("tool", "R"), A], "tools": [tool(name, key)]}
        for name, key in ("fa", "gb")
    ]
    paths = in_each_format(tmp_path, rows)
    exported = pyarrow.parquet.read_table(paths[1]).to_pylist()
    assert exported != rows
    for path in [*paths, write_lines(tmp_path / "exported.jsonl", exported)]:
        assert [{"messages": row.messages, "tools": row.tools} for row in load(path).train] == rows


@pytest.mark.parametrize(
    "turns",
    [
        [calling("f", '{"a": null}') | {"content": None}, says("tool", "R")],
        [says("assistant", None, function_call={"name": "f", "arguments": '{"a": null}'}), says("function", "R")],
        share_gpt(function_call=json.dumps({"name": "f", "arguments": '{"a": null}'}), observation="R"),
    ],
)
def test_tool_calls_and_reasoning_have_one_form(tmp_path, turns):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [Q, *turns, A | {"thinking": "T"}]}])
    assert load(path).train[0].messages == [
        Q,
        calling("f", {"a": None}),
        says("tool", "R"),
        A | {"reasoning_content": "T"},
    ]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": [S, Q], "chosen": [A], "rejected": [B]}, {}),
        ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, {}),
        ({"chosen": [S, Q, A], "rejected": [S, Q, B]}, {}),
        ({"input": {"messages": [S, Q]}, "preferred_output": [A], "non_preferred_output": [B]}, {}),
        ({"prompt": "Q", "chosen": [S, Q, A], "rejected": [S, Q, B]}, {"dataset_name": "Tulu3Preference"}),
        (
            {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
            {"system_prompt": "S"},
        ),
        (
            {
                "conversations": share_gpt(system="S", human="Q"),
                "chosen": share_gpt(gpt="A"),
                "rejected": share_gpt(gpt="B"),
            },
            {},
        ),
        (
            {"p": [S, Q], "w": "A", "l": "B"},
            {"dataset_name": "BinaryPreferenceDataset", "prompt_key": "p", "chosen_key": "w", "rejected_key": "l"},
        ),
        (
            {"context": [S, Q], "completions": [{"rank": 1, "completion": [B]}, {"rank": 0, "completion": [A]}]},
            {"dataset_name": "PreferenceDataset"},
        ),
        (
            {"context": [S, Q], "response1": "A", "response2": "B", "overall_preference": -2},
            {"dataset_name": "HelpSteer3"},
        ),
        ({"context": [S, Q], "response1": "B", "response2": "A", "overall_preference": 1}, {}),
    ],
)
def test_a_pair_is_known_by_its_columns(tmp_path, row, keys):
    for path in in_each_format(tmp_path, [row]):
        (found,) = load(path, "pairs", **keys).train
        assert [(side.messages, side.trained) for side in (found.chosen, found.rejected)] == [
            ([S, Q, own], (2,)) for own in (A, B)
        ]


def encoder_of(name="bytes", size=300):
    tokenizer = Tokenizer(TokenizerConfig(name=name), size)
    return Encoder(tokenizer, [tokenizer.hf.eos_token_id], data(dataset_name="Sums"))


def test_two_whole_texts_part_at_a_word_and_take_no_chat_template(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"chosen": "The sky is blue.", "rejected": "The sky is brown."}])
    encoder = encoder_of()
    texts = map(encoder.marked, encoder.encode(load(path, "pairs").train[0]))
    assert list(texts) == [f"The sky is\u27e6 {word}.<eos>\u27e7" for word in ("blue", "brown")]


def test_a_completion_that_is_labelled_false_is_not_taught(tmp_path):
    rows = [{"prompt": "Q", "completion": text, "label": text == "A"} for text in "AB"]
    for path in in_each_format(tmp_path, rows):
        splits = load(path)
        assert [row.gold for row in splits.train] == ["A"]
        assert "1 rows have the label false" in said(splits)
    with pytest.raises(UserError, match="no row has the label true"):
        load(write_lines(tmp_path / "b.jsonl", rows[1:]))


@pytest.mark.parametrize("column", ["prompt", "reasoning"])
def test_a_column_that_may_belong_to_the_conversation_is_reported_until_the_recipe_chooses(tmp_path, column):
    path = write_lines(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A", "question": "Q", column: "X"}])
    assert [own.cause for own in load(path).warnings()] == [f"The model never sees the column {column} of {path}:1."]
    assert not load(path, input_key="instruction").warnings()


def test_text_that_the_tokenizer_cannot_spell_is_refused(tmp_path):
    rows = load(write_lines(tmp_path / "a.jsonl", [{"prompt": "ab", "completion": text} for text in ("cd!", "yes")]))
    encoder = encoder_of("examples/models/glm5.2-tiny")
    encoder.require_fit([rows.train[0]])
    with pytest.raises(UserError, match=r"no tokens for most of the response of .*a.jsonl:2"):
        encoder.require_fit([rows.train[1]])


def test_ties_and_empty_responses_are_left_out_and_named(tmp_path):
    rows = [
        {"context": [Q], "response1": "A", "response2": "B", "overall_preference": 0},
        {"prompt": "Q", "chosen": "A", "rejected": [A]},
        {"context": [Q], "completions": [{"rank": 0, "completion": [own]} for own in (A, B)]},
        {"prompt": "Q", "chosen": " ", "rejected": "B"},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
    ]
    splits = load(write_lines(tmp_path / "a.jsonl", rows), "pairs")
    assert [row.place[-1] for rows in (splits.faults["ties"], splits.train) for row in rows] == list("1235")
    assert "3 rows prefer neither" in said(splits) and f"none, and are left out: {tmp_path}/a.jsonl:4." in said(splits)


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("conversations", {"text": "x"}, "it has no prompt in messages, .* columns are text"),
        ("conversations", {"messages": [Q, says("asistant", "A")]}, "in message 2 of messages, the role 'asistant'"),
        ("conversations", {"messages": [Q, {"role": "assistant", "text": "A"}]}, "message 2 .* content is missing"),
        ("conversations", {"messages": [Q, {"role": ["x"], "content": "A"}]}, "there is no role"),
        ("conversations", {"messages": ["Q", "A"]}, "message 1 .* is not an object"),
        ("conversations", {"messages": [says("user", [{"type": "image"}]), A]}, "is not text"),
        ("conversations", {"messages": [Q, calling("f", "{a:")]}, "the arguments of f cannot be read"),
        ("conversations", {"messages": [Q, calling(None, {})]}, "a tool call has no name"),
        ("conversations", {"messages": [Q, A | {"weight": 0.5}]}, "the weight is 0.5"),
        ("conversations", {"messages": [S, A]}, "no message is the user's"),
        ("conversations", {"messages": [Q, A] * 3000}, "over 4096 messages"),
        ("pairs", {"prompt": "Q", "chosen": "A"}, "no column rejected, only prompt, chosen"),
        ("pairs", {"chosen": "A", "rejected": "B"}, "it has no prompt"),
        ("pairs", {"prompt": " ", "chosen": "A", "rejected": "B"}, "its prompt is empty"),
        ("pairs", {"prompt": "", "chosen": "It is A", "rejected": "It is B"}, "no prompt, and .*a.jsonl:1 has one"),
        ("pairs", {"chosen": [Q, A], "rejected": [S, Q, B]}, "differ in message 1"),
        ("pairs", {"context": [Q], "completions": [{"rank": 0, "completion": [A]}] * 3}, "is not two objects"),
        ("pairs", {"context": [Q], "overall_preference": "first"}, "overall_preference is 'first'"),
    ],
)
def test_a_malformed_row_is_named_with_its_cause(tmp_path, kind, row, expected):
    good = {"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B"}
    with pytest.raises(UserError, match=f"a.jsonl:2: .*{expected}"):
        load(write_lines(tmp_path / "a.jsonl", [good, row]), kind)


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        ("conversations", {"output_key": "outptu"}, "no row has a response. Columns: input, output"),
        ("conversations", {"system_key": "s"}, "system_key\n.*no column s, only"),
        ("conversations", {"tool_key": "t"}, "tool_key\n.*no column t, only"),
        ("conversations", {"chosen_key": "c"}, "chosen_key\n.*it is for preference pairs, and not for conversations"),
        ("conversations", {"num_shots": 1}, "num_shots\n.*it is for prompts"),
        ("pairs", {"dataset_name": "GSM8K"}, "dataset_name\n.*not for preference pairs"),
        ("pairs", {"processor": "sft_processor"}, "processor\n.*it is for conversations"),
    ],
)
def test_no_key_is_ignored(tmp_path, kind, keys, expected):
    with pytest.raises(UserError, match=expected):
        load(write_lines(tmp_path / "a.jsonl", [{"input": "Q", "output": "A"}]), kind, **keys)


@pytest.mark.parametrize("keys", [{"chat_key": "c"}, {"dataset_name": "squad"}, {"processor": "sft_processor"}])
def test_rl_refuses_the_keys_of_sft(keys):
    keys = {"dataset_name": "Sums"} | keys
    assert not list(data_problems(data(**keys), "conversations")) and list(data_problems(data(**keys), "prompts"))
    with pytest.raises(UserError, match="not for prompts for RL"):
        test_examples.load(**keys)


def test_a_held_out_prompt_keeps_all_its_rows_and_is_not_trained_on(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"input": f"q{n % 10}", "output": f"a{n}"} for n in range(30)])
    other = {"data_path": str(write_lines(tmp_path / "v.jsonl", [{"messages": [S, says("user", "q0"), A]}]))}
    splits = load(path, split_validation_size=0.2, validation=other)
    train, held_out = ({row.prompt[-1]["content"] for row in rows} for rows in (splits.train, splits.validation))
    assert splits.validation.sizes == [6, 1] and not train & held_out and len(train | held_out) == 10
    assert len(splits.train) + len(splits.faults["validation_overlap"]) == 24


def test_the_stream_resumes_and_drops_overlong_rows_by_name(tmp_path, caplog):
    rows = [{"input": str(n), "output": "a" * (99 if n == 3 else 1)} for n in range(7)]
    splits, encode = load(write_lines(tmp_path / "a.jsonl", rows)), encoder_of().encode
    first, second = (
        RowStream(splits.train, lambda row, _: Encoded(row, encode(row)), 50, 2, 0, splits.mix, "sft.max_num_epochs")
        for _ in "12"
    )
    taken = first.take(5)
    second.position = first.position
    rest = first.take(99)
    assert [own.row for own in second.take(99)] == [own.row for own in rest]
    assert sorted(own.row.place[-1] for own in taken + rest) == sorted("123567" * 2)
    assert first.dropped == 2 and f"rows of over 50 tokens: {tmp_path}/a.jsonl:4" in caplog.text
    kept, dropped = validation_rows(splits.train, encode, 50, None)
    found = measure(splits.train, encode, 50)
    assert len(kept) == 6 and [row.place for row in dropped] == found.too_long == [f"{tmp_path}/a.jsonl:4"]
    assert found.lengths[-1] == found.first.length + 98
    with pytest.raises(UserError, match=r"sft\.max_num_epochs"):
        first.position = 15


def test_the_tiny_task_is_one_task_for_sft_dpo_and_rl():
    source = {"dataset_name": "CommonestLetter", "split_validation_size": 0.1, "max_samples": 300}
    chats, pairs, prompts = load(**source), load(kind="pairs", **source), test_examples.load(**source)
    held_out = [{(row.messages[0]["content"], row.gold) for row in own.validation} for own in (chats, pairs, prompts)]
    assert held_out[0] == held_out[1] == held_out[2] and fingerprint(chats.train) != fingerprint(pairs.train)
    for row in pairs.train:
        letters = row.prompt[0]["content"]
        assert max(map(letters.count, "abcd")) == letters.count(row.chosen.gold) > letters.count(row.rejected.gold)
    encoder, row = encoder_of("examples/models/glm5.2-tiny", 8), pairs.train[0]
    texts = [encoder.marked(sample) for own in (chats.train[0], row) for sample in encoder.encode(own)]
    letters = row.prompt[0]["content"]
    assert texts == [f"{letters}=\u27e6{own}<eos>\u27e7" for own in (row.gold, row.gold, row.rejected.gold)]
    assert load(dataset_name="Sums").train[0].messages == [says("user", "What is 2 + 2?"), says("assistant", "4")]


def test_rl_says_that_add_bos_does_nothing_for_it():
    assert "data.add_bos has no effect" in said(
        test_examples.load_examples(test_examples.BASE.changed({"data.add_bos": True}))
    )
