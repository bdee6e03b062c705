import random

import pytest

from nemo_rl.environments.calculator import calculate


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("0.1 + 0.2", "0.3"), (" 1/3", "0.333333333333"), ("-2**-2", "-0.25"), ("999999 * 999999 + 1", "999998000002")],
)
def test_it_is_exact(expression, expected):
    assert calculate(expression) == expected


def test_it_agrees_with_python():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(f"{rng.randint(1, 99)} {rng.choice(['+', '-', '*', '//', '%'])} " for _ in range(5)) + "7"
        assert calculate(text) == str(eval(text))


@pytest.mark.parametrize(
    "expression", ["", "9**9**9", "2**0.5", "1 % 0", "x", "len('a')", "True", "1e999", "-" * 499 + "x", "1" * 501, "\0"]
)
def test_anything_else_is_refused_in_words_for_the_model(expression):
    with pytest.raises(ValueError):
        calculate(expression)
