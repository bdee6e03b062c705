"""Why vLLM failed. The process that did only logs that, and its parent says to "see root cause above"."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.errors import RunError

_RAISED = re.compile(r"^\(\w+ pid=\d+\) ERROR [^\]]*\] ([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)


class VllmLog:
    """This process's output, which vLLM's processes inherit, from now on: an earlier engine may have written there."""

    def __init__(self, path: Path = Path("/proc/self/fd/1")) -> None:
        self._path, self._start = path, path.stat().st_size

    def first_error(self) -> str:
        """Empty if a process was killed, say."""
        found = _RAISED.search(self._path.read_bytes()[self._start :].decode(errors="replace"))
        return found[1][:1000] if found else ""

    @contextmanager
    def explaining_the_start(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not ("root cause" in str(error) and self.first_error()):
                raise
            raise RunError(f"vLLM did not start: {self.first_error()}") from error
