"""Whole runs of the families."""

import json
import pickle
import shutil

import pytest

from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import UserError
from tests.support import one_process
from tests.support.adapters import in_peft
from tests.support.models import FAMILIES, load_reference, random_samples, reference_logprobs
from tests.support.recipes import REPLAY, ROOT, SHORT, lora, megatron, on_checkpoint, series, train

UNLIKE_GLM5 = ["glm4.5", "moonlight", "qwen3.5-moe", "gpt-oss"]
TASK = ["env.letters.reward=nemo_rl.environments.toy.coin_flip", "policy.max_total_sequence_length=80"]
TASK += ["policy.generation.max_new_tokens=6", *megatron(optimizer="{lr:1e-3}")]


def replay_of(family):
    return REPLAY * ("num_experts_per_tok" in FAMILIES[family])


@pytest.mark.slow
@pytest.mark.parametrize("family", UNLIKE_GLM5)
def test_an_adapter_trains_with_replayed_routes_and_exports(checkpoints, tmp_path, family):
    saving = f"checkpointing={{enabled:true,checkpoint_dir:'{tmp_path}/saved'}}"
    metrics = one_process.train(
        tmp_path, *on_checkpoint(checkpoints[family]), *TASK, *lora(), *replay_of(family), saving
    )
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001 and min(series(metrics, "train/grad_norm")) > 0
    assert not any(series(metrics, "train/router_replay/rerouted_share"))
    one_process.run("export", tmp_path / "saved", tmp_path / "merged", "--merged")
    one_process.run("export", tmp_path / "saved", tmp_path / "adapter", "--adapter")
    models = (
        load_reference(tmp_path / "merged"),
        in_peft(checkpoints[family], tmp_path / "adapter"),
        load_reference(checkpoints[family]),
    )
    merged, adapted, base = (reference_logprobs(model, random_samples(1)[-1]) for model in models)
    assert (merged - adapted).abs().max() < 1e-4 < (merged - base).abs().max() / 10


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_two_steps_on_a_gpu_in_bfloat16(checkpoints, tmp_path, family):
    on_gpu = ["cluster.gpus_per_node=1", "policy.precision=bfloat16"]
    # Half of a prompt. Among only 8 keys, one that rounding selects differently moves a token far.
    on_gpu += ["+policy.hf_config_overrides.index_topk=24"] * ("index_topk" in FAMILIES[family])
    metrics = train(tmp_path, *SHORT, *on_checkpoint(checkpoints[family]), *TASK, *replay_of(family), *on_gpu)
    print(family, errors := series(metrics, "train/token_mult_prob_error"))
    assert len(errors) == 2 and max(errors) < 1.1 and min(series(metrics, "train/grad_norm")) > 0


def test_a_tokenizers_own_code_runs_only_when_the_recipe_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(ROOT / "examples/models/glm5.2-tiny", tmp_path / "own")
    (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "model.Config"}}')
    (folder / "model.py").write_text("raise SystemExit")
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass\n")
    named = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | named))
    with pytest.raises(UserError, match=r"set policy.tokenizer.trust_remote_code"):
        Tokenizer(TokenizerConfig(name=str(folder)), None)
    tokenizer = Tokenizer(TokenizerConfig(name=str(folder), trust_remote_code=True), None).hf
    assert type(pickle.loads(pickle.dumps(tokenizer))).__name__ == "Own"
