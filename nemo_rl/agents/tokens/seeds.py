"""A seed for each call, from its context, so that it does not depend on the order in which parallel calls arrive."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from nemo_rl.records.trajectory import Tokens


@dataclass(eq=False)
class Draw:
    seed: int
    is_lost: bool = False  # it was cancelled, or its request was sent again
    is_continued: bool = False  # a later request has its reply, so the agent got it

    @property
    def is_used(self) -> bool:
        return self.is_continued or not self.is_lost


class Seeds:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._draws = defaultdict[tuple[int, int], list[Draw]](list)
        self._retries_due = Counter[tuple[int, int]]()  # of lost calls whose seeds went to other requests

    def draw(self, context: Tokens, is_retry: bool) -> Draw:
        """Asking again gives a new seed. A retry keeps the lost call's, or timeouts would select short responses."""
        key = len(context), zlib.crc32(context.data)
        draws = self._draws[key]
        number = next((number for number, draw in enumerate(draws) if not draw.is_used), len(draws))
        if number < len(draws):
            self._retries_due[key] += not is_retry
        elif is_retry and self._retries_due[key]:
            self._retries_due[key] -= 1
        elif is_retry and draws and not draws[-1].is_continued:  # no hang-up was seen, so the reply went astray
            number -= 1
            draws[number].is_lost = True
        seed = np.random.SeedSequence([self._seed, *key, number]).generate_state(1, np.uint64)[0]
        draws[number : number + 1] = [Draw(int(seed) >> 1)]
        return draws[number]
