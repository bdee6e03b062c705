"""Architectures that only Megatron-Bridge describes."""

import numpy as np
import pytest

from nemo_rl.errors import UserError
from nemo_rl.models import bridged
from nemo_rl.models.families import FAMILIES
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.model import describe, read_model
from nemo_rl.records.dump import read_dump
from nemo_rl.records.trajectory import Sample
from tests.functional.test_family_runs import TASK
from tests.support import one_process
from tests.support.models import BRIDGED, load_reference, reference_logprobs
from tests.support.recipes import on_checkpoint, series, tiny

pytestmark = pytest.mark.slow


@pytest.mark.nightly
def test_mistral_trains_and_has_transformers_logprobs_before_and_after(checkpoints, tmp_path):
    overrides = [*on_checkpoint(checkpoints["mistral"]), *TASK]
    with pytest.raises(UserError, match=r"family mistral is not implemented, only llama.*megatron_bridge"):
        read_model(tiny(*overrides).policy)
    overrides += [
        "policy.megatron_bridge=true",
        "grpo.max_num_steps=3",
        f"grpo.rollout_dumps.write_dir={tmp_path}/dumps",
    ]
    overrides += [f"checkpointing={{enabled:true,save_period:2,checkpoint_dir:'{tmp_path}/saved'}}"]
    assert min(series(one_process.train(tmp_path, *overrides), "train/grad_norm")) > 0
    one_process.run("export", tmp_path / "saved" / "step_2", tmp_path / "trained")
    for step, folder in ((1, checkpoints["mistral"]), (3, tmp_path / "trained")):
        model = load_reference(folder)
        for row in read_dump(tmp_path / "dumps" / f"step_{step}.parquet")[1][::4]:
            sample = Sample.scoring(row.trajectory.prompt, row.trajectory.response)
            np.testing.assert_allclose(row.trainer_logprobs, reference_logprobs(model, sample).detach(), atol=1e-4)


def test_experts_are_read_and_what_our_layers_lack_is_refused():
    config = BRIDGED["olmoe"]
    description = bridged.ask_bridge(config)
    model = describe(HfConfig(config | {bridged.KEY: description}, {}), "vllm", {})
    assert "olmoe" not in FAMILIES and model.architecture.attention.norms_span_heads
    assert (model.architecture.experts.count, model.architecture.experts.normalize) == (8, False)
    for change, expected in (
        ({"settings": description["settings"] | {"softmax_scale": 2}}, "sets softmax_scale"),
        ({"settings": description["settings"] | {"activation_func": "gelu"}}, "only activation_func = silu"),
        ({"tensors": description["tensors"][1:]}, "need lm_head.weight"),
    ):
        with pytest.raises(UserError, match=expected):
            describe(HfConfig(config | {bridged.KEY: description | change}, {}), "vllm", {})
