"""`nemo-rl dashboard --watch`. A page from a file may not fetch, but it may load scripts, so the news are scripts."""

import contextlib
import logging
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import xxhash

from nemo_rl.errors import UserError
from nemo_rl.suites.dashboard.page import PageData, as_json, page_data, page_text, write_output
from nemo_rl.suites.dashboard.sources import has_runs, read_recipes

logger = logging.getLogger(__name__)

_PAUSE_S = 2
_PAUSE_PER_READING_S = 4  # so that a large history takes a fifth of a core at most


class Watcher:
    """Keeps the page, and two scripts in a folder beside it: a small one that the page polls, and the data."""

    def __init__(self, folders: Sequence[Path], output: Path) -> None:
        self._folders, self._output = folders, output
        self._live = output.with_name(f"{output.name}.live")
        self._data = page_data({})
        self._version = ""
        self._notes: list[str] = []

    def refresh(self) -> None:
        """What cannot be read now may be half written, so the page keeps what it had and says why."""
        try:
            started = [folder for folder in self._folders if has_runs(folder)]
            notes = [f"Waiting for a run in {folder}." for folder in self._folders if folder not in started]
            self._data = page_data(read_recipes(started, None) if started else {})
        except (UserError, OSError) as error:
            notes = [f"The page is not up to date. {error}"]
        for note in (note for note in notes if note not in self._notes):
            logger.info("%s", note)
        self._notes = notes
        self._publish(self._data)

    def _publish(self, data: PageData) -> None:
        text = as_json(vars(data))
        if (version := xxhash.xxh3_64_hexdigest(text.encode())) != self._version:
            write_output(self._live / "data.js", f"receiveData({as_json(version)}, {text});")
            write_output(self._output, page_text(data, {"folder": self._live.name, "version": version}))
            self._version = version
        state = {"version": version, "notes": self._notes, "checked": time.time()}
        write_output(self._live / "state.js", f"receiveState({as_json(state)});")

    def close(self) -> None:
        """Leaves an ordinary page, if there was a run to show."""
        if self._data.recipes:
            write_output(self._output, page_text(self._data))
        for name in ("state.js", "data.js"):
            (self._live / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # someone else's files stay
            self._live.rmdir()


def follow(folders: Sequence[Path], output: Path) -> None:
    """Returns at Ctrl-C or SIGTERM."""
    if file := next((folder for folder in folders if folder.is_file()), None):
        raise UserError(f"{file}: it is not a folder.\n  Give a run's logger.log_dir, or a folder above it.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    watcher = Watcher(folders, output)
    with contextlib.suppress(KeyboardInterrupt):
        watcher.refresh()
        logger.info("Open %s, which updates by itself. Ctrl-C stops.", output.resolve().as_uri())
        seconds = 0.0
        while True:
            time.sleep(max(_PAUSE_S, _PAUSE_PER_READING_S * seconds))
            start = time.process_time()
            watcher.refresh()
            seconds = time.process_time() - start
    watcher.close()
    logger.info("Stopped watching.")
