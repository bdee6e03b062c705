"""What `nemo-rl node` refuses before it listens or starts Ray."""

from types import SimpleNamespace

import pytest

from nemo_rl.cli.node import node
from nemo_rl.errors import UserError
from nemo_rl.launch.attempts import LogTail, attempts_of, new_attempt
from nemo_rl.launch.node.head import Head


@pytest.mark.parametrize(
    ("options", "token", "expected"),
    [
        ({"rank": 2}, "", "ranks are 0 to 1"),
        ({"command": None}, "", "no command"),
        ({"command": ["nemo-rl train"]}, "", "separate words"),
        ({"head": None}, "", "--head is missing"),
        ({"head": "http://127.0.0.1:1"}, "", "HOST:PORT"),
        ({"head": "127.0.0.1:99999"}, "", "HOST:PORT"),
        ({"time": "4h"}, "", "H:MM:SS"),
        ({"job": "../x"}, "", "letters, digits"),
        ({}, "", "There is no token"),
        ({}, "hunter2", "16 or more"),
        ({"token_file": "none"}, "a-token-that-is-long-enough", "cannot be read"),
        ({"token_file": "empty"}, "a-token-that-is-long-enough", "16 or more"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, options, token, expected):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    (tmp_path / "empty").touch()
    options = {key: tmp_path / value if key == "token_file" else value for key, value in options.items()}
    with pytest.raises(UserError, match=expected) as caught:
        node(**{"rank": 0, "nodes": 2, "command": ["true"], "head": "127.0.0.1"} | options)
    assert not token or token not in str(caught.value)


def test_attempts_are_in_order_and_of_one_job(tmp_path):
    made = [new_attempt(tmp_path, "a.b") for _ in range(12)]
    for other in ("a.bc", "axb", "a"):
        new_attempt(tmp_path, other)
    assert attempts_of(tmp_path, "a.b") == made


def test_a_secret_that_is_written_in_two_parts_is_not_shown(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "first-half-second-half")
    tail = LogTail(log := tmp_path / "log")
    for text in ("a\nfirst-half", "a\nfirst-half-second-half\nb"):
        log.write_text(text)
        tail.show()
    tail.show(to_the_end=True)
    assert capsys.readouterr().out == "a\n${oc.env:HF_TOKEN}\nb"


def test_rank_0_passes_on_an_error_that_its_log_has_shown(tmp_path):
    head = Head.__new__(Head)  # without its signal handlers
    head.settings, head.was_signalled = SimpleNamespace(slurm_attempt=None), False
    head._attempt, head._lost = tmp_path, {}
    end = head._outcome(SimpleNamespace(status=2, last_words=lambda: "A mistake."), is_late=False)
    assert (end.status, str(end), end.is_shown) == (2, "A mistake.", True)
