import pytest

from nemo_rl.environments import Attempt
from nemo_rl.environments.calculator import stated_result


@pytest.mark.parametrize(
    ("response", "reward"), [("It is 42.", 1), ("It is 41.", 0), ('<tool_call>{"name": "42"}}</tool_call>', 0)]
)
def test_only_a_result_that_is_stated_is_paid(response, reward):
    assert stated_result(Attempt([], response, "stop", "42", {})) == reward
