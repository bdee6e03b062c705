import json
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

import pytest

from nemo_rl.environments import Attempt
from nemo_rl.environments.math import dapo_math_verify, grade, hf_math_verify
from nemo_rl.environments.toy import last_integer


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
        (r"\boxed{5 \text{ cm}}", r"5\text{ m}", 0),
        (r"\boxed{5\,\mathrm{kg}}", "5 grams", 0),
        (r"\boxed{5 minutes}", "5 hours", 0),
        ("\\boxed{12 m\u00b2}", "12", 1),
        ("\\boxed{12cm\u00b3}", "12", 1),
        (r"\boxed{12\,m^{2}}", "12", 1),
        (r"\boxed{12}", "12 m\u00b2", 1),
        ("\\boxed{12 m\u00b2}", r"12 \text{ metres}^2", 1),
        ("\\boxed{13 m\u00b2}", "12", 0),
        ("\\boxed{12 m\u00b2}", "12 cm\u00b2", 0),
        ("\\boxed{12 m\u00b2}", "12 m", 0),
        (r"\boxed{12 x^2}", "12", 0),
        (r"\boxed{12 s^2}", "12", 0),
        (r"\boxed{12m^2}", "12", 0),
        (r"\boxed{12 m^2}", "12m^2", 1),
        (r"\boxed{ACB}", "ABC", 0),
        (r"\boxed{no}", "on", 0),
        (r"\boxed{2024-02-02}", "2024-01-03", 0),
        (r"\boxed{5 \text{ million}}", "5", 0),
        (r"\boxed{5 \text{ million dollars}}", "5", 0),
        (r"\boxed{5 \text{ million dollars}}", "5000000", 1),
        ("The answer is 5 million.", "5", 0),
        ("The answer is 10\u00b2.", "10", 0),
        ("The answer is 3\u00bd", "3", 0),
        ("\\boxed{3\u00bd}", "3.5", 1),
        ("\\boxed{\u00bd}", "0.5", 1),
        ("\\boxed{\u20133}", "-3", 1),
        ("\\boxed{x\u00b2 + 1}", "x^2+1", 1),
        (r"\boxed{2{,}5}", "2.5", 1),
        (r"\boxed{2{,}500}", "2500", 1),
        (r"\boxed{5 \text{ centimetres}}", r"5\text{ cm}", 1),
        (r"\boxed{5 \text{ cm}}", "5", 1),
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
        (r"<think>Maybe \boxed{18}? No.</think> The answer is 17.", "18", 0),
        (r"<think>Maybe \boxed{17}? No.</think> The answer is 18.", "18", 1),
        (r"<think>Perhaps \boxed{18}, but let me start over and", "18", 0),
        (r"Maybe \boxed{18}? No.</think>I give up.", "18", 0),
        (r"<think>a</think>\boxed{18}<think>No, wait", "18", 0),
        (r"<|channel|>analysis<|message|>\boxed{18}", "18", 0),
        (r"<|channel|>analysis<|message|>\boxed{17}<|end|><|start|>assistant<|channel|>final<|message|>18", "18", 1),
        (r"\boxed{35\%}", "35%", 1),
        (r"\boxed{35\%}", "35", 1),
        (r"\boxed{35\%}", "0.35", 1),
        (r"\boxed{35}", r"35\%", 1),
        (r"\boxed{\frac{7}{20}}", "35%", 1),
        (r"\boxed{0.35\%}", "35%", 0),
        (r"\boxed{33\frac{1}{3}\%}", "1/3", 1),
        (r"\boxed{(10\%, 20\%)}", "(10%,20%)", 1),
        ("The answer is 18? No, it is 17.", "18", 0),
        ("The answer is 18, from 3 boxes of 6.", "18", 1),
        ("She answered 3 more, which makes 18.", "18", 1),
        ("It is 35%.", "0.35", 1),
        ("It is 0.35%.", "35%", 0),
        ("It is 1.2 million.", "1200000", 1),
        (r"\boxed{3 \text{ million}}", "3 billion", 0),
        (r"\boxed{0.00001}", "1e-05", 1),
        (r"\boxed{10^{-5}}", "1e-05", 1),
        (r"\boxed{x = 2.5 \times 10^{-7} \text{ m}}", "2.5e-07", 1),
        ("It is 2.5 x 10^-7.", "2.5e-07", 1),
        ("It is 1e-05.", "1", 0),
        (r"\boxed{0.0005}", "5e-4", 1),
        (r"\boxed{-1 + 2e}", "2e-1", 1),
        (r"\boxed{(0.00001, 2)}", "(1e-05, 2)", 1),
        (r"\boxed{0.0000004}", "0.00000025", 0),
        (r"\boxed{0}", "0.00000025", 0),
        (r"\boxed{0.1234567}", "0.1234568", 0),
        (r"\boxed{0.123457}", "0.1234568", 0),
        (r"\boxed{(0.0000004, 1)}", "(0.00000025, 1)", 0),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{100}}", 0),
        (r"\boxed{0.0}", r"2^{-70}", 0),
        (r"\boxed{12345678901234567892}", "12345678901234567891", 0),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"\boxed{0.33}", r"\frac{1}{3}", 0),
        (r"\boxed{1.414214}", r"\sqrt{2}", 1),
        (r"\boxed{0.\overline{3}}", r"\frac{1}{3}", 1),
        (r"\boxed{\frac{1}{3}}", str(1 / 3), 1),
        (r"\boxed{0.3}", str(0.1 + 0.2), 1),
        (r"\boxed{201}", "1 200", 0),
        (r"\boxed{1200}", "1 200", 1),
        (r"\boxed{1\,200}", "201", 0),
        (r"\boxed{2 3}", "5", 0),
        (r"\boxed{\log_2 128}", r"\log_{2}(128)", 1),
        (r"\boxed{1 1/2}", "1.5", 1),
        (r"\boxed{1 1/2}", "1", 0),
        ("It is \u22123.", "-3", 1),
        ("It is -$5.", "-5", 1),
        (r"\boxed{\textbf{12}}", "12", 1),
        (r"\boxed{\frac{1}{0}}", "1", 0),
        (r"\boxed{4210_7}", "4210_{5}", 0),
        (r"\boxed{4210_5}", "4210_{5}", 1),
        (r"\boxed{2:15}", "4:30", 0),
        (r"\boxed{seat}", "east", 0),
    ],
)
def test_grade(response, gold, reward):
    assert grade(response, gold) == reward


def test_off_the_main_thread_a_check_has_its_time_limit_too():
    with ThreadPoolExecutor(2) as pool:
        responses = [r"\boxed{x + 9^{9^{9^{9}}}}", r"\boxed{1 + x}", r"\boxed{x}"]
        endless, right, wrong = (pool.submit(grade, response, "x+1") for response in responses)
        assert isinstance(endless.exception(), TimeoutError) and (right.result(), wrong.result()) == (1, 0)


def spellings(value, rng):
    """Those that stand in prose, and those of LaTeX."""
    full, grouped, scientific = f"{value:f}", f"{value:,f}", f"{value:e}"
    mantissa, _, exponent = scientific.partition("e")
    plain = [full, grouped, grouped.replace(",", rng.choice(" \u00a0\u202f")), scientific, scientific.upper()]
    plain += [repr(float(value)), full + ("00" if "." in full else ".0"), full.replace("-", "\u2212")]
    latex = [grouped.replace(",", mark) for mark in ("{,}", r"\,", r",\!")]
    latex += [rf"{mantissa} \times 10^{{{int(exponent)}}}", rf"{full} \text{{ cm}}"]
    if (fraction := Fraction(value)).denominator > 1:
        plain.append(str(fraction))
        latex.append(rf"\dfrac{{{fraction.numerator}}}{{{fraction.denominator}}}")
    return plain, latex


def test_two_spellings_of_a_number_are_equal_and_two_numbers_never_are():
    rng = random.Random(0)
    for _ in range(200):
        digits, exponent = rng.randrange(1, 10 ** rng.randint(1, 12)) * rng.choice([1, -1]), rng.randint(-14, 6)
        value, last_place = Decimal(digits).scaleb(exponent), Decimal(1).scaleb(exponent)
        plain, latex = spellings(value, rng)
        for other in (value, value + last_place, value + last_place / 10, -value, value * 10):
            gold = rng.choice([own for kind in spellings(other, rng) for own in kind])
            for response in (rf"So $\boxed{{{rng.choice(plain + latex)}}}$.", f"It is {rng.choice(plain)} in all."):
                assert grade(response, gold) == (other == value), (response, gold)


@pytest.mark.parametrize(
    ("reward", "response", "finish_reason", "expected"),
    [
        (hf_math_verify, "So we have 34", "stop", 1),
        (hf_math_verify, "So we have 34", "length", 0),
        (hf_math_verify, r"\boxed{34}. Next, 7", "length", 1),
        (dapo_math_verify, "Answer: 34", "length", 0),
        (dapo_math_verify, "Answer: 34\nNext", "length", 1),
        (last_integer, "It is 34.0.", "stop", 1),
        (last_integer, "It is 0.34.", "stop", 0),
        (last_integer, "It is 1,034.", "stop", 0),
    ],
)
def test_a_part_of_an_answer_is_none(reward, response, finish_reason, expected):
    assert reward(Attempt([], response, finish_reason, "34", {})) == expected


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


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("name", ["gsm8k/train", "gsm8k/test", "math500/test"])
def test_published_solutions_earn_their_golds(shared_data, name):
    for row in map(json.loads, (shared_data / f"{name}.jsonl").read_text().splitlines()):
        solution = row.get("solution") or row["answer"]
        assert grade(solution, row["answer"].rpartition("#### ")[2]) == 1, row
