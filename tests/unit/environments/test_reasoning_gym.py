import ast
import dataclasses
import json
import os
import subprocess
import sys
from enum import Enum

import pytest

from nemo_rl.config import load_config
from nemo_rl.config.problems import RecipeError
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data import gym
from nemo_rl.data.examples import load_examples
from nemo_rl.environments import Attempt
from tests.support import one_process
from tests.support.recipes import TINY

RECIPE = "grpo-smollm2-135m-1n0g-megatron-reasoning-gym"
MIX = [
    "data.default={dataset_name: ReasoningGym, size: 200, split_validation_size: 0.2, env_name: gym}",
    "data.train=[{task: chain_sum, task_options: {max_terms: 2, max_digits: 2}, weight: 3}, {task: gcd, weight: 1}]",
]
ENV = f"env.letters.reward={gym.REWARD}"
WITHOUT_GOLDS = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}
EVALUATING = "binary_matrix n_queens spiral_matrix string_insertion countdown intermediate_integration "
EVALUATING += "polynomial_multiplication puzzle24 simple_integration"


def rows_of(task, size=2, seed=0, key="data.train", **options):
    source = DatasetConfig(dataset_name="ReasoningGym", task=task, size=size, task_options=options)
    return list(gym.rows(source, key, seed))


def scores(row, response, reason="stop"):
    from nemo_rl.environments.reasoning_gym import score_answer

    return score_answer(Attempt([], response, reason, row["answer"], row))


def score(row, answer):
    return sum(scores(row, f"<answer>{answer}</answer>").values())


def on(task, *overrides):
    return ["data.train.dataset_name=ReasoningGym", f"data.train.task={task}", "data.train.size=20", ENV, *overrides]


def test_a_mix_has_its_weights_its_options_and_validation_rows_of_its_own():
    splits = load_examples(config := load_config(RECIPE, MIX))
    assert config.data.validation_names == ["chain_sum", "gcd"] and [part.weight for part in splits.mix] == [3, 1]
    train, validation = ({e.messages[-1]["content"] for e in part} for part in (splits.train, splits.validation))
    assert len(validation) > 60 and len(train) > 240 and not train & validation
    for example in splits.train:
        if example.dataset == "chain_sum":
            expression = ast.literal_eval(example.row["metadata"])["expression"]
            first, sign, second = expression.split()
            assert expression in example.messages[-1]["content"]
            assert int(example.gold) == int(first) + int(sign + second)


def test_nearby_seeds_and_validation_get_other_rows_and_the_same_seed_the_same():
    def questions(**settings):
        return [row["question"] for row in rows_of("chain_sum", 70, min_digits=4, **settings)]

    others = questions(seed=1) + questions(key="data.validation")
    assert questions() == questions() and len(set(questions() + others)) == 210


def test_a_prompt_asks_for_tags_unless_the_recipe_has_a_template():
    def prompt(*overrides):
        example = load_examples(load_config(TINY, on("gcd", *overrides))).train[0]
        return example.messages[0]["content"].replace(example.row["question"], "Q")

    assert prompt().startswith("Q\n\n") and "<answer>" in prompt()
    assert prompt("data.train.prompt_template='{} Go.'") == "Q Go."


@pytest.mark.parametrize(
    ("overrides", "key", "words"),
    [
        (on("count_down"), "task", "Did you mean countdown?"),
        (on("composite"), "task", "each with a weight"),
        (on("null"), "task", "needs a task"),
        (on("gcd", "data.train.task_options={max_valeu: 3}"), "task_options.max_valeu", "Did you mean max_value?"),
        (on("gcd", "data.train.task_options={max_value: many}"), "task_options.max_value", "valid integer"),
        (on("gcd", "data.train.task_options={seed: 3}"), "task_options.seed", "beside task"),
        (on("gcd", "data.train.task_options={min_value: 9, max_value: 3}"), "task_options", "max_value must be"),
        (on("gcd", "data.train.env_name=math"), "env_name", gym.REWARD),
        (["data.train.task=gcd"], "task", "It is for ReasoningGym"),
        (["data.train.size=5"], "size", "It is for ReasoningGym"),
    ],
)
def test_a_mistake_is_refused_by_its_key(overrides, key, words):
    with pytest.raises(RecipeError) as raised:
        config = load_config(TINY, overrides)
        gym.check_task(config, config.data.sources("train")[0][1], "data.train")
    (problem,) = raised.value.problems
    assert problem.key == f"data.train.{key}" and words in str(raised.value)


def test_without_the_extra_the_message_has_the_command(monkeypatch):
    monkeypatch.setattr(gym, "find_spec", lambda name: None)
    with pytest.raises(RecipeError, match="uv sync --extra reasoning-gym"):
        load_examples(load_config(RECIPE))


@pytest.mark.slow
def test_the_answer_is_in_the_last_tags_or_a_box_or_is_the_whole_final_answer():
    (row,) = rows_of("spell_backward", 1)
    gold, right, wrong = row["answer"], {"correct": 1, "partial": 0}, {"correct": 0, "partial": 0}
    for response in (f" {gold}\n", f"<answer>1</answer> No: <answer>\n{gold}\n</answer>.", f"So \\boxed{{{gold}}}"):
        assert scores(row, response) == right
    for response in ("", "<answer></answer>", f"<think><answer>{gold}</answer>", f"<think>{gold}</think>1"):
        assert scores(row, response) == wrong
    assert scores(row, gold, "length") == wrong and scores(row, f"<answer>{gold}</answer> and", "length") == right
    nearly = scores(row, gold[:-1] + "1")
    assert nearly["correct"] == 0 and 0 < nearly["partial"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("task", EVALUATING.split())
def test_an_answer_that_the_library_would_run_is_not_run(task, tmp_path):
    from reasoning_gym import create_dataset

    (row,) = rows_of(task, 1)
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').close()"
    spelt = "eval(" + "+".join(f"chr({ord(letter)})" for letter in code) + ")"
    assert score(row, row["answer"]) == 1 and score(row, code) == score(row, spelt) == 0 and not marker.exists()
    theirs = create_dataset(task, seed=0, size=1)
    theirs.score_answer(code, theirs[0])
    assert marker.exists() != (vars(sys.modules[type(theirs).__module__]).get("eval") is ast.literal_eval)


@pytest.mark.slow
def test_lists_keep_their_partial_credit_and_wrong_answers_get_no_full_marks():
    (row,) = rows_of("spiral_matrix", 1)
    assert score(row, list(map(int, row["answer"].split()))) == 0.1
    assert score(rows_of("prime_factorization", 1)[0], "no idea") == 0  # the library raises
    assert score(rows_of("puzzle24", 1)[0], "6 + 6 + 6 + 6") == 0
    (row,) = rows_of("game_of_life_halting", 1)
    assert sorted([score(row, "True"), score(row, "False"), score(row, "Maybe")]) == [0, 0, 1]


@pytest.mark.nightly
def test_a_task_that_never_yields_a_row_is_stopped(monkeypatch):
    monkeypatch.setattr(gym, "MAX_SECONDS_FOR_A_ROW", 1)
    with pytest.raises(RecipeError, match="took over 1 s"):
        rows_of("puzzle24", min_value=1, max_value=1)
    monkeypatch.undo()
    assert len(rows_of("gcd")) == 2


@pytest.mark.nightly
def test_a_restart_gives_the_same_rows_of_the_tasks_that_use_sets_or_global_generators():
    tasks = [
        "polynomial_multiplication",
        "isomorphic_strings",
        "ransom_note",
        "word_ladder",
        "knight_swap",
        "list_functions",
    ]
    code = f"from {__name__} import rows_of; print([rows_of(task, 3) for task in {tasks}])"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert ast.literal_eval(output) == [rows_of(task, 3) for task in tasks]


@pytest.mark.nightly
def test_every_task_takes_its_defaults_pays_for_its_gold_and_compiles_no_answer():
    from reasoning_gym.factory import DATASETS

    from nemo_rl.data.gym_tasks import TASKS

    executed, faults = [], []
    sys.addaudithook(lambda event, values: event == "exec" and executed.append(getattr(values[0], "co_names", ())))
    for task in TASKS:
        defaults = {k: v for k, v in dataclasses.asdict(DATASETS[task][1]()).items() if k not in ("seed", "size")}
        options = json.loads(json.dumps(defaults, default=lambda v: v.value if isinstance(v, Enum) else str(v)))
        if task == "intermediate_integration":  # its default is text, against its own type
            options["symbols"] = ["x"]
        for row in rows_of(task, 8, **options):
            assert (row["answer"] is None) == (task in WITHOUT_GOLDS) and ast.literal_eval(row["metadata"])
            if "Integral(" in (row["answer"] or ""):  # the library left it unsolved, and would pay for that
                assert score(row, row["answer"]) == 0
            elif row["answer"] is not None and scores(row, f"<answer>{row['answer']}</answer>")["correct"] != 1:
                faults.append((task, row["answer"]))
        if score(row, "(1).the_probe") >= 1 or any("the_probe" in names for names in executed):
            faults.append((task, "ran the answer, or paid for it"))
        executed.clear()
    assert len(TASKS) > 100 and faults == []


@pytest.mark.nightly
def test_the_commands_work_with_a_task(tmp_path):
    scored = one_process.run("score", "--config", RECIPE, "--limit", "5", *MIX).stdout
    assert scored.count("(env.gym)") == 2 and "warning: All" not in scored and "empty response" not in scored
    assert "Did you mean gcd?" in one_process.run("check", "--config", RECIPE, "data.train.task=gdc", status=2).stdout

    task = on("ransom_note", "policy.max_total_sequence_length=600", "env.letters.reward_noise=0.1")
    saving = ["checkpointing.enabled=true", f"checkpointing.checkpoint_dir={tmp_path / 'saved'}"]
    small = ["grpo.num_prompts_per_step=2", "policy.sequence_packing={train_mb_tokens: 1024, logprob_mb_tokens: 1024}"]
    one_process.train(tmp_path, *task, *saving, *small, "grpo.max_num_steps=1")
    metrics = one_process.train(tmp_path, *task, *saving, *small, "grpo.max_num_steps=2")
    assert sorted(path.name for path in (tmp_path / "saved").glob("step_*"))[-1] == "step_2" and metrics
