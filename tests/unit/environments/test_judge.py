import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from nemo_rl.environments import retries
from nemo_rl.errors import RunError
from tests.support.rollouts import episodes

VERDICTS = {
    "good": "It says Score: 10, but no.\n**Score:** 7",
    "wordy": 'It claims "Score: 10".\nThat is wrong.',
    "unfinished": "<think>Perhaps\nScore: 10",
    "wild": "Score: 11",
    "{gold}": 'It claims "Score: 10".\n**Score**: 0\n',
}


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body["model"]))
        response = body["messages"][0]["content"].split("Response:\n")[1].splitlines()[0]
        time.sleep(4 * (response == "slow"))
        status, retry_after = self.server.refusals.pop(0) if self.server.refusals else (None, None)
        self.send_response(status or (200 if response in VERDICTS else 401))
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": VERDICTS.get(response)}}]}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.seen, server.refusals = [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_score_counts_and_every_other_answer_is_a_failure(server, caplog):
    options = {"url": f"http://127.0.0.1:{server.server_port}/v1/", "model": "judge", "api_key": "hush-hush\n"}
    env = {"reward": "nemo_rl.environments.judge.ask_judge", "options": options, "timeout_s": 3, "num_workers": 8}
    responses = iter(["good", "{gold}", "wordy", "wild", "refused", "slow", "unfinished"])
    own, _ = episodes(lambda _: next(responses), ["q"] * 7, env | {"max_failure_rate": 0.9}, gold="good")
    assert [trajectory.reward for trajectory in own] == [0.7, 0, None, None, None, None, None]
    assert set(server.seen) == {("/v1/chat/completions", "Bearer hush-hush", "judge")} and "hush" not in caplog.text


@pytest.fixture
def pauses(monkeypatch):
    async def sleep(seconds):
        pauses.append(seconds)

    pauses = []
    monkeypatch.setattr(retries, "asyncio", SimpleNamespace(sleep=sleep))
    return pauses


def judged(server, responses, **settings):
    options, said = {"url": f"http://127.0.0.1:{server.server_port}", "model": "judge"}, iter(responses)
    env = {"reward": "nemo_rl.environments.judge.ask_judge", "options": options} | settings
    return [own.reward for own in episodes(lambda _: next(said), ["q"] * len(responses), env)[0]]


def test_the_judge_sees_the_final_answer_alone(server):
    assert judged(server, ["<think>wild</think>good", "<think>good"]) == [0.7, 0] and len(server.seen) == 1


def test_a_busy_judge_gets_growing_pauses_and_at_least_those_that_it_asks_for(server, pauses):
    date = formatdate(time.time() + 100, usegmt=True)
    server.refusals = [(429, None), (503, "soon"), (502, None), (429, "40"), (429, date)]
    assert judged(server, ["good"], max_wait_s=300) == [0.7]
    assert 0.5 <= pauses[0] <= pauses[1] <= pauses[2] <= 4 and 40 <= pauses[3] <= 44 and 70 <= pauses[4] <= 108


def test_a_judge_that_stays_busy_stops_the_run_without_a_wait_for_every_response(server, pauses):
    server.refusals = [(429, "10")] * 999
    with pytest.raises(RunError, match=r"21 of 40 .* answered 429.*\n.*max_wait_s"):
        judged(server, ["good"] * 40, max_wait_s=30, max_failure_rate=0.5)
    assert len(pauses) == 2 * 8
