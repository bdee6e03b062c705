"""Why vLLM did not start. The process that failed only logs that, and its parent says to "see root cause above"."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.errors import RunError

_OWN_LOG = Path("/proc/self/fd/1")  # which its processes inherit
_RAISED = re.compile(r"^\(\w+ pid=\d+\) (?:ERROR [^\]]*\] )?([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)


@contextmanager
def naming_the_cause(log: Path = _OWN_LOG) -> Iterator[None]:
    start = log.stat().st_size  # the log of an engine that this one replaces comes before
    try:
        yield
    except Exception as error:
        causes = _RAISED.findall(log.read_bytes()[start:].decode(errors="replace"))
        if not (causes and "root cause" in str(error)):
            raise
        raise RunError(f"vLLM did not start: {causes[0][:1000]}") from error
