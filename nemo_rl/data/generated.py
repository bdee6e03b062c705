"""Tasks that need no download."""

import itertools
import random
from collections.abc import Iterator

from nemo_rl.data.rows import Row


def sums(seed: int) -> Iterator[Row]:
    """Sums of two numbers. Each pair appears in one order only, so that a held-out problem is really unseen."""
    rng = random.Random(seed)
    for pair in itertools.combinations_with_replacement(range(2, 31), 2):
        a, b = rng.sample(pair, 2)
        yield {"input": f"What is {a} + {b}?", "output": str(a + b)}


def commonest_letter(seed: int) -> Iterator[Row]:
    """The prompt has 23 to 31 of the letters a to d, and the answer is the most frequent one."""
    rng = random.Random(seed)
    for _ in range(4096):
        favourite = rng.choice("abcd")
        letters = "".join(favourite if rng.random() < 0.6 else rng.choice("abcd") for _ in range(rng.randint(23, 31)))
        yield {"input": letters, "output": max("abcd", key=letters.count)}


def commonest_letter_pairs(seed: int) -> Iterator[Row]:
    """The same prompts, each with its answer and a letter that is less frequent."""
    rng = random.Random(f"{seed} rejected")
    for row in commonest_letter(seed):
        letters, answer = row["input"], row["output"]
        wrong = [letter for letter in "abcd" if letters.count(letter) < letters.count(answer)]
        yield {"input": letters, "chosen": answer, "rejected": rng.choice(wrong or [answer])}


def secret_letter(seed: int) -> Iterator[Row]:
    """The prompt says nothing about the answer, which the model can only get from the environment."""
    rng = random.Random(seed)
    for signs in itertools.product("e=", repeat=12):
        yield {"input": "".join(signs), "output": rng.choice("abcd")}


def products(seed: int) -> Iterator[Row]:
    """Arithmetic that is too long to do reliably without a calculator."""
    rng = random.Random(seed)
    for _ in range(65_536):
        a, b, c = (rng.randrange(1000, 1_000_000) for _ in range(3))
        yield {"input": f"What is {a} * {b} + {c}?", "output": str(a * b + c)}


def seeds(count: int, is_validation: bool, seed: int) -> Iterator[Row]:
    """For an environment that makes its own problems. Training gets even seeds and validation odd ones."""
    first = random.Random(seed).randrange(1 << 30)
    for number in range(first, first + count):
        own = 2 * (number % (1 << 30)) + is_validation
        yield {"input": seed_prompt(own), "seed": own}


def seed_prompt(seed: object) -> str:
    """It tells the rows of `seeds` apart, and is not shown to the model."""
    return f"(seed {seed})"
