import json

import pytest
import yaml

from nemo_rl.cli.main import main
from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from tests.support.recipes import TINY, tiny

AGENT = "tests.support.agents.obedient"


def test_data_sets_use_the_environment_called_agent_unless_a_later_name_says_otherwise(tmp_path):
    config = tiny(f"env.agent.function={AGENT}")
    assert config.data.environments == ["agent"] and config.env["agent"].timeout_s == 600
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(config.settings()))
    assert load_config(tmp_path / "again.yaml").data.environments == ["agent"]
    assert load_config("grpo_math_1B", ["env.agent.command=python agent.py"]).data.environments == ["agent"]
    assert load_config(f"{TINY}-agent", ["data.train.env_name=letters"]).data.environments == ["letters"]
    mix = "data.train=[{dataset_name:Sums},{dataset_name:Sums,env_name:agent}]"
    assert load_config("grpo_math_1B", [mix, f"env.agent.function={AGENT}"]).data.environments == ["agent", "math"]


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("python3.12 -u 'my agent.py' app.py", (2, "my agent.py")),
        ("uv run a.py", (2, "a.py")),
        ("./a.py", (0, "./a.py")),
        ("python -m aider app.py", None),
        ("docker run image python a.py", None),
    ],
)
def test_a_commands_script_is_the_file_that_python_runs(line, script):
    assert tiny(f'env.agent.command="{line}"').env["agent"].script == script


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (f"env.agent={{function:{AGENT},command:[sh]}}", "names the agent too"),
        (f"env.agent={{function:{AGENT},step:a.b}}", "runs the episodes"),
        (f"env.agent={{function:{AGENT},tools:[a.b]}}", "runs the episodes"),
        ("env.agent={command:[sh],options:{a:1}}", "A command takes none"),
        ("env.agent.command='sh a.sh | tee log'", "No shell reads it"),
        ("env.agent.command='aider --url $OPENAI_BASE_URL'", r"Each episode sets it.*\[sh, -c"),
        ("env.agent.command=[aider,'--out=$NEMO_RL_REWARD_FILE']", "Each episode sets it"),
        ("env.agent.command=[python,-c,'$HOME']", "oc.env:HOME"),
        ("env.agent.command=[]", "a program with its arguments"),
        ("env.letters.max_calls=3", "It is for an agent"),
        (f"env.other.function={AGENT}", "No data set uses this environment"),
    ],
)
def test_a_mistake_is_refused(override, cause):
    with pytest.raises(UserError, match=cause):
        tiny(override)


@pytest.mark.parametrize(
    ("overrides", "kind", "cause"),
    [
        (
            ["env.agent.function=tests.support.agents.is_hello"],
            "errors",
            "cannot be called with a task and an endpoint",
        ),
        (["env.agent.function=tests.support.agents.swapped"], "errors", "the task first"),
        ([f"env.agent={{function:{AGENT},options:{{foldr:a}}}}"], "errors", "foldr"),
        (["env.agent.function=tests.support.agents.obedeint"], "errors", "obedeint"),
        (["env.agent.command=[no-such-program]"], "warnings", "no program no-such-program"),
        (["env.agent.command=[python,missing.py]"], "warnings", "no file missing.py"),
        ([f"env.agent.function={AGENT}", "grpo.max_rollout_turns=3"], "warnings", "its own turns"),
    ],
)
def test_check_finds_what_would_stop_an_agent(overrides, kind, cause, capsys):
    with pytest.raises(SystemExit):
        main(["check", "--config", TINY, "--json", *overrides])
    assert cause in str(json.loads(capsys.readouterr().out)[kind])


@pytest.mark.parametrize("command", ["[sh,-c,'echo $X >$NEMO_RL_REWARD_FILE']", "\"bash -e -lc 'a $OPENAI_MODEL'\""])
def test_a_shell_may_read_its_own_variables(command):
    assert "$" in tiny(f"env.agent.command={command}").env["agent"].command[-1]


def test_an_overlong_penalty_may_start_beyond_one_sequence_since_branches_add_up():
    shaping = "grpo.reward_shaping={enabled:true,max_response_length:100,overlong_buffer_length:10}"
    assert tiny(f"env.agent.function={AGENT}", shaping).policy.max_total_sequence_length < 90
    with pytest.raises(UserError, match="no response has more than 20"):
        tiny(f"env.agent={{function:{AGENT},max_calls:10}}", shaping)


def test_check_says_how_large_the_trees_may_grow(capsys):
    overrides = [f"env.agent={{function:{AGENT},max_episode_tokens:1000}}", "policy.router_replay.enabled=false"]
    with pytest.raises(SystemExit):
        main(["check", "--config", TINY, *overrides])
    assert "1,000 tokens, in micro-batches of 512; 256 such trees take 3.33 MB" in capsys.readouterr().out
