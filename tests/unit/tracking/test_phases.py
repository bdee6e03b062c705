import threading

import pytest

from nemo_rl.tracking import phases
from tests.support.processes import wait_until


def test_a_phase_is_repeated_while_it_lasts_and_leaves_no_thread(monkeypatch, caplog):
    monkeypatch.setattr(phases, "REMINDER_SECONDS", 0.01)
    caplog.set_level("INFO")
    before = set(threading.enumerate())
    with pytest.raises(KeyError), phases.phase("loading the LoRA adapter"):
        wait_until(lambda: len(caplog.messages) > 2)
        raise KeyError
    first, *reminders = caplog.messages
    assert first == "Loading the LoRA adapter..." and set(threading.enumerate()) <= before
    assert all(line.startswith("Still loading the LoRA adapter (") for line in reminders)
