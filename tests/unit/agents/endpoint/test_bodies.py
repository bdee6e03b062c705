import json
import random

import pytest

from nemo_rl.agents.chat import RefusedRequest
from nemo_rl.agents.endpoint.bodies import Bodies

ITEMS = [{"role": "user", "content": 'a],"'}, {"role": "user", "content": "é"}, 1, 12, [], [[1], 2], None, ""]


@pytest.mark.parametrize("seed", range(8))
def test_requests_read_as_they_would_alone(seed):
    rng, bodies, histories = random.Random(seed), Bodies(), [[]]
    style = {"indent": rng.choice([None, 1]), "ensure_ascii": rng.random() < 0.5}
    for _ in range(100):
        earlier = rng.choice(histories[-4:])
        histories.append(earlier[: rng.choice([None, None, -1])] + rng.choices(ITEMS, k=rng.randrange(3)))
        history = histories[-1] if rng.random() < 0.9 else "text"
        request = {"before": rng.random(), rng.choice(["messages", "input"]): history, "after": ["x"]}
        assert bodies.parse(json.dumps(request, **style).encode()) == request


def test_a_repeated_message_is_not_parsed_again():
    bodies = Bodies()
    first, second = (bodies.parse(json.dumps({"messages": ITEMS[:count]}).encode()) for count in (1, 2))
    assert second["messages"][0] is first["messages"][0]


@pytest.mark.parametrize(
    "rest",
    [b"]", b'"\xff"]', b"[" * 200 + b"]" * 201, b"[" * 100_000 + b"]" * 100_001],
    ids=["comma", "bytes", "deep", "deeper"],
)
def test_what_follows_a_known_history_is_checked(rest):
    bodies = Bodies()
    bodies.parse(b'{"messages": [1]}')
    with pytest.raises(RefusedRequest):
        bodies.parse(b'{"messages": [1,' + rest + b"}")
