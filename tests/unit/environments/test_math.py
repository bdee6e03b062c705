import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from nemo_rl.environments import Attempt
from nemo_rl.environments.math import dapo_math_verify, grade


@pytest.mark.parametrize(
    ("response", "gold", "reward"),
    [
        (r"\boxed{12}", "12", 1),
        (r"\boxed{13}", "12", 0),
        ("20 + 10", "30", 0),
        ("What is 20 + 10?", "30", 0),
        ("$20 + 10$", "30", 0),
        (r"\boxed{20 + 10}", "30", 0),
        (r"\boxed{5 \times 6}", "30", 0),
        (r"\boxed{\frac{60}{2}}", "30", 0),
        (r"\boxed{20\,+\,10}", "30", 0),
        (r"\boxed{20 + {10}}", "30", 0),
        (r"\boxed{20 + 10}", r"30^\circ", 0),
        (r"\boxed{20 + 10}", r"\$30", 0),
        ("60 / 2", "30", 0),
        ("0.25 + 0.25", "0.5", 0),
        (r"\boxed{\frac{1}{4} + \frac{1}{4}}", r"\frac{1}{2}", 0),
        ("20 + 10 = 30", "30", 1),
        ("$20 + 10 = 30$", "30", 1),
        ("The answer is 30.", "30", 1),
        ("It is 30!", "30", 1),
        (r"\boxed{x = 30}", "30", 1),
        (r"\boxed{30^\circ}", "30", 1),
        (r"\boxed{30 \text{ cm}^2}", "30", 1),
        (r"\boxed{\$30.00}", "30", 1),
        (r"\boxed{215} so \boxed{215}", "215", 1),
        (r"\boxed{215}" + " and 7 more" * 50, "215", 1),
        (r"\boxed{215} no, \boxed{216}", "215", 0),
        (r"\boxed{216} no, \boxed{215}", "215", 1),
        (r"\boxed{215} no, \boxed{21", "215", 0),
        (r"\boxed{1200}", "1,200", 1),
        (r"\boxed{1,200}", "1200", 1),
        (r"\boxed{-3.0}", "-3", 1),
        (r"\boxed{3}", "-3", 0),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{\dfrac12}", "0.5", 1),
        (r"\boxed{1 + \sqrt{2}}", r"\sqrt2+1", 1),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
        (r"\boxed{25}", "025", 1),
        (r"\boxed{}", "", 0),
        ("", "0", 0),
    ],
)
def test_grade(response, gold, reward):
    assert grade(response, gold) == reward


def test_grading_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, r"\boxed{12.0}", "12").result() == 1


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("so\nAnswer: 34", 1),
        ("**Answer:** $34$.", 1),
        (r"Answer: \boxed{34}", 1),
        ("Answer: 34\nAnswer: 35", 0),
        ("Answer: 30 + 4", 0),
        (r"\boxed{34}", 0),
        ("34\nAnswer:", 0),
    ],
)
def test_dapos_format(response, reward):
    assert dapo_math_verify(Attempt([], response, "stop", "34", {})) == reward


def test_published_golds_match_themselves_and_not_their_neighbours(shared_data):
    def column(name):
        return [json.loads(line)["answer"] for line in (shared_data / name).read_text().splitlines()]

    gsm8k = [answer.rpartition("#### ")[2] for answer in column("gsm8k/train.jsonl")]
    awkward = [gold for gold in gsm8k if not gold.isdigit()]
    assert all(grade(f"It is {gold.replace(',', '')}.", gold) for gold in awkward)
    # With spaces, so that the texts differ and Math-Verify has to parse both.
    golds = column("math500/test.jsonl")
    assert [gold for gold in golds if not grade(rf"So $\boxed{{ {gold} }}$.", gold)] == []
    assert not any(grade(rf"\boxed{{{a}}}", b) for a, b in pairwise(golds[:100]) if a not in b)
