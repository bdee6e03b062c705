"""What a command says while it starts, so that a slow start is not taken for a hang."""

import logging
import threading
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

REMINDER_SECONDS = 30.0


@contextmanager
def phase(doing: str) -> Iterator[None]:
    """Says what begins, such as "loading the policy", and says so again for as long as it lasts."""
    started = time.monotonic()
    ended = threading.Event()

    def remind() -> None:
        while not ended.wait(REMINDER_SECONDS):
            logger.info("Still %s (%.0f s).", doing, time.monotonic() - started)

    logger.info("%s%s...", doing[0].upper(), doing[1:])
    reminder = threading.Thread(target=remind, daemon=True)  # the phase may block the event loop
    reminder.start()
    try:
        yield
    finally:
        ended.set()
        reminder.join()


async def in_phase[Result](doing: str, work: Awaitable[Result]) -> Result:
    with phase(doing):
        return await work
