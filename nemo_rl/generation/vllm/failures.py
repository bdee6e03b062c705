"""Finding why vLLM failed. The failing process only logs the cause, and its parent says "see root cause above"."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.errors import RunError

_OUTPUT = Path("/proc/self/fd/1")
_RAISED = re.compile(r"^\(\w+ pid=\d+\) ERROR [^\]]*\] ([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)


class VllmLog:
    """This process's output, which vLLM's processes inherit. What an earlier engine wrote there is skipped."""

    def __init__(self) -> None:
        self._start = _OUTPUT.stat().st_size

    def first_error(self) -> str:
        """The first exception that a vLLM process logged. There is none if the process was killed, say."""
        found = _RAISED.search(_OUTPUT.read_bytes()[self._start :].decode(errors="replace"))
        return found[1][:1000] if found else ""

    @contextmanager
    def explaining_start_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not ("root cause" in str(error) and self.first_error()):
                raise
            raise RunError(f"vLLM did not start: {self.first_error()}") from error
