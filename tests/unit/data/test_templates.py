"""Prompt templates, system prompts, shards and the names of data sets."""

import gzip
import random
from collections import Counter

import pyarrow.parquet
import pytest
from pydantic import ValidationError

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.examples import load_examples
from nemo_rl.data.order import epoch_order, fair_sample
from nemo_rl.errors import UserError
from tests.unit.data.test_examples import BASE, configured, load, said, write_lines

ROW = {"input": "I", "Question": "Q {x}", "context": "C", "output": "7", "n": 1e-5, "m": {"k": "K"}, "list": ["a", 2]}


def prompts(splits):
    return [example.messages[-1]["content"] for example in splits.train]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{context}\n{question} { context }", "C\nQ {x} C"),
        (
            r"{question} \boxed{} \frac{a}{b} \text{output} {{output}}",
            r"Q {x} \boxed{} \frac{a}{b} \text{output} {output}",
        ),
        (r'\boxed{{}} {"a": 1}\n{context} \boxed{{{n}}}', r'\boxed{} {"a": 1}\nC \boxed{0.00001}'),
        ("{m.k} {list}", "K a\n2"),
        (r"\boxed{{}} \boxed{output} {x} x^{2} {}", r"\boxed{} \boxed{output} {x} x^{2} I"),
        (r"\text{}", r"\textI"),
    ],
)
def test_a_template_is_filled_inline_or_from_a_file(tmp_path, template, expected):
    (tmp_path / "t.txt").write_text(template, encoding="utf-8-sig", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW | {"list": ["a", "2"]}]), tmp_path / "a.parquet")
    inline = load(write_lines(tmp_path / "a.jsonl", [ROW]), prompt_template=template)
    assert prompts(inline) == prompts(load(tmp_path / "a.parquet", prompt_file=f"{tmp_path}/t.txt")) == [expected]
    assert not said(inline)


@pytest.mark.parametrize(
    ("keys", "second", "expected"),
    [
        ({"prompt_template": "{contxt}"}, ROW, r"a.jsonl:1: .*\{contxt\}.* only input, Question.*\n.*mean \{context\}"),
        ({"prompt_template": "{input}{context}"}, {"input": "a", "output": 1}, r"a.jsonl:2: .* only input, output\."),
        ({"prompt_template": "{input}{context}"}, ROW | {"context": None}, r"a.jsonl:2: it has no value for .*context"),
        ({"prompt_template": "Say {context}"}, ROW | {"context": " "}, "a.jsonl:2: the prompt is empty"),
        ({"prompt_template": "{m}"}, ROW, "a.jsonl:1: .* is not text"),
        ({"prompt_template": "{input} {list[0]}"}, ROW, "no such column"),
        ({"prompt_template": "{{ input }}"}, ROW, "prompt_template: holds 0 places"),
        ({"prompt_template": "{context}", "input_key": "Question"}, ROW, "input_key = Question would have no effect"),
    ],
)
def test_a_template_that_does_not_fit_a_row_is_refused(tmp_path, keys, second, expected):
    with pytest.raises(UserError, match=expected):
        load(write_lines(tmp_path / "a.jsonl", [ROW, second]), **keys)


@pytest.mark.parametrize(("template", "word"), [("{input} {Output}", "the answer"), ("{context} {}", "stays as text")])
def test_a_template_that_is_probably_a_mistake_gets_a_warning(tmp_path, template, word):
    assert word in said(load(write_lines(tmp_path / "a.jsonl", [ROW]), prompt_template=template))


def test_repeats_overlap_and_the_split_go_by_the_whole_filled_prompt(tmp_path):
    (tmp_path / "t.csv").write_text("Title\nq;c;output\n" + "".join(f"why;{n};1\n" for n in [*range(10), 3]))
    held_out = {"data_path": str(write_lines(tmp_path / "v.jsonl", [{"input": "why 5", "output": 1}]))}
    splits = load(tmp_path / "t.csv", prompt_template="{q} {c}", validation=held_out)
    assert [[row.place[-2:] for row in splits.faults[name]] for name in ("duplicates", "validation_overlap")] == [
        ["13"],
        [":8"],
    ]
    splits = load(tmp_path / "t.csv", prompt_template="{q} {c}", split_validation_size=0.5)
    assert len(splits.validation) == len(set(prompts(splits))) == 5


def test_a_data_sets_own_text_replaces_the_defaults_file(tmp_path):
    chat = [{"role": "system", "content": "Row."}, {"role": "user", "content": "a"}]
    path = write_lines(tmp_path / "a.jsonl", [{"input": chat, "output": 1}])
    files = dict.fromkeys(["prompt_file", "system_prompt_file"], "examples/prompts/cot.txt")
    config = configured(path, system_prompt="Mine.", prompt_template="<{}>").changed({"data.default": files})
    assert [message["content"] for message in load_examples(config).train[0].messages] == ["Mine.\n\nRow.", "<a>"]
    with pytest.raises(ValidationError, match="Set prompt_file to null"):
        configured(path, prompt_template="{}", **files)


@pytest.mark.parametrize("pattern", ["", "/**", "/**/part-*", "/**.*"])
def test_shards_are_read_in_natural_order_with_their_own_places(tmp_path, pattern, caplog):
    (tmp_path / "z").mkdir()
    write_lines(tmp_path / "part-10.jsonl", [{"input": "c", "output": 1}])
    (tmp_path / "part-2.csv").write_text("input,output\na,1\nb,1\n")
    (tmp_path / "z" / "part-1.jsonl.gz").write_bytes(gzip.compress(b'\n{"input": "d", "output": 1}'))
    for name in ("part-3.jsonl", "part-4.jsonl.xz", "_SUCCESS", "README.md", "~$part-5.xlsx"):
        (tmp_path / name).touch()
    (tmp_path / ".part-6.jsonl").write_text("not JSON")
    splits = load(f"{tmp_path}{pattern}")
    places = [example.place.removeprefix(f"{tmp_path}/") for example in splits.train]
    assert places == ["part-2.csv:2", "part-2.csv:3", "part-10.jsonl:1", "z/part-1.jsonl.gz:2"]
    assert "1 file(s) are not read, as their format is unknown: part-4.jsonl.xz." in caplog.text


def test_a_folders_files_that_are_in_no_split_are_reported(tmp_path, caplog):
    for name in ("train", "extra"):
        write_lines(tmp_path / f"{name}.jsonl", [{"input": name, "output": 1}])
    assert prompts(load(tmp_path)) == ["train"] and "none of train: extra.jsonl" in caplog.text


def test_a_glob_without_files_is_refused_and_a_file_is_never_a_glob(tmp_path):
    with pytest.raises(UserError, match=r"There is no file rows/\*"):
        load("rows/*")
    assert prompts(load(write_lines(tmp_path / "a[1].jsonl", [ROW]))) == ["I"]


@pytest.mark.parametrize(
    ("sets", "expected"),
    [
        (["my file.JSONL.gz", "gsm/*.csv", "x/part-*.csv", "org/Set-1.5", "*.csv"], "my_file gsm part Set-1.5 data"),
        (["a/test.csv", "b/test.csv"], "a_test b_test"),
        (["a.csv", "a.jsonl", {"dataset_name": "GSM8K", "name": "a"}], "a_2 a_3 a"),
        ([{"dataset_name": "GSM8K", "split": name} for name in ("train", "test")], "GSM8K_train GSM8K_test"),
    ],
)
def test_validation_sets_have_distinct_names(sets, expected):
    train = [{"dataset_name": "Products"}, {"dataset_name": "Sums", "split_validation_size": 0.1}]
    validation = [{"data_path": own} if isinstance(own, str) else own for own in sets]
    data = DataConfig(train=train, validation=validation, max_input_seq_length=1)
    assert data.validation_names == ["Sums", *expected.split()]


def test_an_example_has_its_data_sets_name_which_suits_a_metric():
    assert load_examples(BASE).validation[0].dataset == "CommonestLetter"
    with pytest.raises(ValidationError, match="such as a_b"):
        configured("a.csv", name="a/b")


@pytest.mark.parametrize("seed", range(20))
def test_validation_sets_share_the_limit_fairly(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 5, 30, 400]) for _ in range(rng.randint(1, 4))]
    most = rng.randint(1, 100)
    rows = [row for _, row in fair_sample(sizes, most)]
    owners = [number for number, size in enumerate(sizes) for _ in range(size)]
    counts = Counter(owners[row] for row in rows)
    assert len(set(rows)) == len(rows) == min(sum(sizes), max(most, len(sizes)))
    assert all(counts[n] >= min(size, max(1, max(counts.values()) - 1)) for n, size in enumerate(sizes))
    assert fair_sample([400], most) == list(enumerate(epoch_order(0, 400, (), 0)[:most]))
