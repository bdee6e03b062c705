import pytest

from nemo_rl.errors import RunError
from nemo_rl.suites.collect import collect
from nemo_rl.suites.files import write_record
from nemo_rl.suites.manifest import Manifest
from nemo_rl.suites.verdict import SuiteVerdict
from nemo_rl.tracking.status import StatusFile
from tests.support.history import read_history


def test_a_crash_keeps_the_first_line_of_an_error_that_is_longer_than_the_kept_end_of_its_log(tmp_path):
    (logs := tmp_path / "a/logs").mkdir(parents=True)
    error = "Rank 3 ran out of memory." + "\n  a frame" * 30
    StatusFile(logs, last_step=4).update(phase="failed", error=error)
    (tmp_path / "a/output.log").write_text(error + "\n")
    SuiteVerdict("It stopped.", 0, False, 1, []).write(tmp_path / "a")
    manifest = Manifest("nightly", "2026-01-01T01:00:00+00:00", "2026-01-01", "abc", "Start", {"a": 0})
    write_record(tmp_path / "suite.json", vars(manifest))
    with pytest.raises(RunError):
        collect(tmp_path, tmp_path / "history", None, wait=False)
    (entry,) = read_history(tmp_path / "history")
    assert entry.run.error.startswith("It stopped.\nRank 3 ran out of memory.\n") and entry.run.commit == "abc"
