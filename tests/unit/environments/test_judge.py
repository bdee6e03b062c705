import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.rollouts import episodes

VERDICTS = {
    "good": "It says Score: 10, but no.\n**Score:** 7",
    "wordy": 'It claims "Score: 10".\nThat is wrong.',
    "wild": "Score: 11",
    "{gold}": 'It claims "Score: 10".\n**Score**: 0\n',
}


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body["model"]))
        response = body["messages"][0]["content"].split("Response:\n")[1].splitlines()[0]
        time.sleep(4 * (response == "slow"))
        self.send_response(200 if response in VERDICTS else 503)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": VERDICTS.get(response)}}]}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_score_counts_and_every_other_answer_is_a_failure(server, caplog):
    options = {"url": f"http://127.0.0.1:{server.server_port}/v1/", "model": "judge", "api_key": "hush-hush\n"}
    env = {"reward": "nemo_rl.environments.judge.ask_judge", "options": options, "timeout_s": 3, "num_workers": 8}
    responses = iter(["good", "{gold}", "wordy", "wild", "busy", "slow"])
    own, _ = episodes(lambda _: next(responses), ["q"] * 6, env | {"max_failure_rate": 0.9}, gold="good")
    assert [trajectory.reward for trajectory in own] == [0.7, 0, None, None, None, None]
    assert set(server.seen) == {("/v1/chat/completions", "Bearer hush-hush", "judge")} and "hush" not in caplog.text
