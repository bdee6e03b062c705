import subprocess
import sys

from tests.support.recipes import TINY


def test_checking_the_data_says_nothing_about_torch_being_absent(monkeypatch):
    monkeypatch.delenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", raising=False)
    monkeypatch.delenv("TRANSFORMERS_VERBOSITY", raising=False)
    command = [sys.executable, "-c", "from nemo_rl.cli.main import main; main()", "check", "--config", TINY, "--data"]
    result = subprocess.run([*command, "data.train.max_samples=20"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
