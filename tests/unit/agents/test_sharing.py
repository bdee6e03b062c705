"""Episodes in one process, and what they must not share."""

import os

import httpx
import pytest

from nemo_rl.agents import worker
from nemo_rl.agents.clients import Caller
from nemo_rl.agents.endpoint.server import Endpoint
from nemo_rl.agents.variables import NO_KEY
from tests.unit.agents.test_running import episodes


@pytest.mark.slow
def test_episodes_share_a_modules_clients_but_no_key_or_working_folder(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    callers = [f"{kind} {number}" for kind in ("sync", "async", "stream", "pool") for number in range(3)]
    others = ["lend", "move", "stay"]
    function = "tests.support.sharing_agents.agent"
    ended, _ = episodes(tmp_path, [*callers, *others, "borrow"], function=function, seconds=0.05)
    assert "a key that is not its episode's" in ended.pop("borrow").error
    assert {prompt: (own.error, own.counts["calls"]) for prompt, own in ended.items()} == {
        prompt: (None, 2 if prompt in callers else 1) for prompt in callers + others
    }
    assert "Traceback" not in capfd.readouterr().err and "OPENAI_API_KEY" not in os.environ


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"Authorization": f"Bearer {NO_KEY}"}, {"authorization": "Bearer own"}),
        ({"X-Api-Key": NO_KEY, "Authorization": "Bearer own"}, {"x-api-key": "own", "authorization": "Bearer own"}),
        ({"X-Api-Key": "other"}, {"x-api-key": NO_KEY}),
        ({}, {}),
    ],
)
def test_a_request_has_its_episodes_key_or_none(given, sent):
    caller = Caller(Endpoint("", "own", ""))
    caller.sign(headers := httpx.Headers(given))
    assert dict(headers) == sent and caller.used_another_key == ("other" in given.values())


def test_chdir_is_refused_where_a_thread_cannot_have_its_own_folder(monkeypatch, tmp_path):
    def unshare(flags):
        raise PermissionError

    monkeypatch.setattr(os, "unshare", unshare)
    monkeypatch.setattr(os, "chdir", os.chdir)
    worker._own_working_folder()
    with pytest.raises(PermissionError, match="every episode"):
        os.chdir(tmp_path)
