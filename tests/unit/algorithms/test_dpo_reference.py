"""What DPO's reference model scores and tokenises again when a run is launched again."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl.algorithms.offline.reference import ReferenceLogprobs
from nemo_rl.config import load_config
from nemo_rl.data.encoder import Encoder
from nemo_rl.data.offline_inputs import read_offline_inputs
from nemo_rl.errors import RunError
from nemo_rl.planning.plan import make_plan
from nemo_rl.runtime.specs import policy_spec

ROWS = [{"prompt": "a" * n, "chosen": "b" * n, "rejected": "c"} for n in range(1, 7)]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Precomputes three steps, and counts the pairs that this tokenised and scored. A token's score is its id."""

    def launched(rows, *overrides):
        (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        keys = [f"data.train={{_override_:true,data_path:{file}}}", "dpo={val_at_start:false,val_at_end:false}"]
        config = load_config("dpo-glm5.2-tiny-1n0g-megatron", [*keys, *overrides])
        plan, scored, tokenised = make_plan(config), [], []
        inputs = read_offline_inputs(config, plan.model)

        async def forward(samples, *_, **__):
            scored.extend(samples[::2])
            return [sample.response.astype(np.float32) for sample in samples]

        reference = ReferenceLogprobs(SimpleNamespace(spec=policy_spec(config, plan), forward=forward), tmp_path)
        with monkeypatch.context() as patch:
            encode = Encoder.encode
            patch.setattr(Encoder, "encode", lambda self, row: tokenised.append(row.place) or encode(self, row))
            asyncio.run(reference.precompute(inputs, 2, 3))
        steps = inputs.stream.take(6)
        expected = [sample.response.mean() for row in steps for sample in row.samples]
        assert len(steps) == 6 and asyncio.run(reference.of(steps)) == pytest.approx(expected)
        return len(set(tokenised)), len(scored)

    return launched


def test_only_what_has_changed_is_tokenised_and_scored_again(launch, tmp_path):
    assert launch(ROWS) == (6, 6)
    assert launch(ROWS) == (0, 0)
    assert launch([*ROWS[1:], ROWS[0] | {"rejected": "d"}]) == (1, 1)
    assert launch(ROWS, "policy.max_total_sequence_length=40") == (6, 0)
    assert launch(ROWS, "data.add_eos=false") == (6, 6)
    next(tmp_path.glob("reference_logprobs_*")).unlink()
    assert launch(ROWS) == (6, 6)


def test_tokens_that_change_unforeseen_stop_the_run_once_and_never_get_a_stale_score(launch, monkeypatch):
    launch(ROWS)
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, row: encode(self, row)[::-1])
    with pytest.raises(RunError, match="Run the command again"):
        launch(ROWS)
    assert launch(ROWS) == (6, 6)
