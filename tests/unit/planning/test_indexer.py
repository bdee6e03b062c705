import pytest

from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.planning.plan import make_plan
from tests.support.recipes import TINY, lora, on_checkpoint

REPLAY, KWARGS = "policy.indexer_replay.enabled=true", "+policy.generation.vllm_kwargs"
LOSS, ADAPTER = "policy.megatron_cfg.model_overrides.dsa_indexer_loss_coeff=0.1", lora(target_modules="[o_proj,wk]")
ON_VLLM = ["cluster.gpus_per_node=2", "policy.precision=bfloat16", "policy.generation.backend=vllm", REPLAY]
MINI = "grpo-glm5.2-mini-1n1g-megatron"


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        (TINY, ADAPTER, "would never train.*Set policy.*dsa_indexer_loss_coeff to 0.01"),
        (TINY, [LOSS], "trains only a LoRA adapter on the indexer"),
        (TINY, [LOSS, *lora()], "add 'indexer.\\*' to"),
        (TINY, [LOSS, *ADAPTER, LOSS.replace("loss_coeff=0.1", "use_sparse_loss=false")], "only the selected keys"),
        (TINY, [LOSS.replace("model_overrides.", ""), *ADAPTER], "belongs under `model_overrides`"),
        (f"ppo{TINY[4:]}-lora", ["value.megatron_cfg.peft.target_modules=[wk]"], "never train.*Set value.megatron_cfg"),
        (MINI, [*ON_VLLM, "policy.generation.vllm_cfg.pipeline_parallel_size=2"], "turn off policy.indexer_replay"),
        (MINI, [*ON_VLLM, "policy.generation.vllm_cfg.enable_prefix_caching=false"], "turn off policy.indexer_replay"),
        (MINI, [*ON_VLLM, f"{KWARGS}.enable_return_routed_experts=false"], "indexer_replay.enabled needs"),
        (MINI, [*ON_VLLM, f"{KWARGS}.attention_config.sparse_mla_shard_q=true"], "shard_q.*cannot be captured"),
        (MINI, [*ON_VLLM, f"{KWARGS}.enable_dbo=true"], "enable_dbo.*cannot be captured"),
        (MINI, [*ON_VLLM, "+policy.hf_config_overrides.first_k_dense_replace=3"], "the model has no experts"),
    ],
)
def test_what_cannot_work_is_refused_by_name(recipe, overrides, expected):
    with pytest.raises(UserError, match=f"(?s){expected}"):
        make_plan(load_config(recipe, overrides))


def test_a_model_without_an_indexer_has_nothing_to_replay(checkpoints):
    with pytest.raises(UserError, match="no sparse attention"):
        make_plan(load_config(TINY, [REPLAY, *on_checkpoint(checkpoints["qwen3-moe"])]))


def test_an_adapter_on_the_indexer_is_sent_merged():
    model = make_plan(load_config(TINY, [REPLAY, LOSS, *ADAPTER])).model
    assert [weight.module for weight in model.weights if model.lora.merges(weight)] == [
        f"model.layers.{layer}.self_attn.indexer.wk" for layer in (0, 2)
    ]
