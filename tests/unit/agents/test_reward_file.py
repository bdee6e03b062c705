import pytest

from nemo_rl.agents.command import _read_reward
from nemo_rl.environments.errors import CallFailed


@pytest.mark.parametrize(
    ("text", "encoding", "reward"),
    [
        ("1\r\n", "utf-16", {"": 1}),
        ("true", "utf-8", {"": 1}),
        ("False\n", "utf-8-sig", {"": 0}),
        (" -.5\n", "utf-8", {"": -0.5}),
        ("{'a': True, 'b': 0.5}", "utf-8", {"a": 1, "b": 0.5}),
    ],
)
def test_a_reward_is_read_as_json_python_or_bc_prints_it(tmp_path, text, encoding, reward):
    (tmp_path / "reward").write_text(text, encoding)
    assert _read_reward(tmp_path / "reward") == reward


@pytest.mark.parametrize(
    "text",
    ["", "0,5", "1\n0", "3/4", "None", "nan", "1e999", "'1'", "-" * 9999, "[" * 9999],
    ids=lambda text: repr(text[:5]),
)
def test_anything_else_is_refused(tmp_path, text):
    (tmp_path / "reward").write_text(text)
    with pytest.raises(CallFailed, match="not a finite number"):
        _read_reward(tmp_path / "reward")
