"""A seed for each call, from its context, so that it does not depend on the order in which parallel calls arrive."""

import zlib
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nemo_rl.agents.tokens.calls import AnsweredCall
from nemo_rl.records.trajectory import Tokens


@dataclass(eq=False)
class Draw:
    seed: int
    is_wanted: bool = True  # False once it was cancelled, or its request was sent again
    call: AnsweredCall | None = None


class Seeds:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._draws = defaultdict[tuple[int, int], list[Draw]](list)

    def draw(self, context: Tokens, is_retry: bool) -> Draw:
        """Asking again gives a new seed. A retry keeps the lost call's, or timeouts would select short responses."""
        key = len(context), zlib.crc32(context.data)
        draws = self._draws[key]
        number = next((number for number, draw in enumerate(draws) if not draw.is_wanted), len(draws))
        if is_retry and draws and number == len(draws) and not (draws[-1].call and draws[-1].call.children):
            number -= 1
            draws[number].is_wanted = False
            if call := draws[number].call:
                call.is_used = False
        seed = np.random.SeedSequence([self._seed, *key, number]).generate_state(1, np.uint64)[0]
        draws[number : number + 1] = [Draw(int(seed) >> 1)]
        return draws[number]
