import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.errors import UserError
from nemo_rl.planning.engines import EngineLayout
from nemo_rl.planning.plan import make_plan
from tests.support.recipes import megatron, tiny

VLLM = "policy.generation.vllm_cfg"
ENDS = "num_layers_in_last_pipeline_stage"


@pytest.fixture
def glm52(shared_data, tmp_path):
    (tmp_path / "config.json").write_bytes((shared_data / "model_configs" / "zai-org--GLM-5.2.json").read_bytes())
    base = [f"policy.model_name={tmp_path}", "policy.generation.backend=vllm", "cluster.gpus_per_node=8"]
    return lambda nodes, *overrides: make_plan(tiny(*base, f"cluster.num_nodes={nodes}", *overrides))


def test_experts_fold_over_tensor_and_data_ranks(glm52):
    assert glm52(8, *megatron(tp=8, ep=32)).policy.data == 8


def test_a_stage_must_start_on_a_layer_with_an_indexer(glm52):
    with pytest.raises(
        UserError, match=r"(?s)Stage 1 would start at layer 9, which reuses layer 6's.*nearest valid split"
    ):
        glm52(64, *megatron(tp=8, pp=8, ep=64, first=9, **{ENDS: 9}))
    stages = glm52(64, *megatron(tp=8, pp=8, ep=64, first=14, **{ENDS: 16})).policy.stages
    assert [len(stage) for stage in stages] == [14, *[8] * 6, 16]


def test_the_suggested_split_is_valid(glm52):
    with pytest.raises(UserError) as caught:
        glm52(64, *megatron(pp=8))
    assert glm52(64, *megatron(pp=8), *(word.rstrip(".") for word in str(caught.value).split() if "=" in word))


def test_the_flagships_replica_is_four_data_parallel_engines(glm52):
    plan = glm52(64, f"{VLLM}.tensor_parallel_size=32", f"{VLLM}.expert_parallel_size=128")
    assert plan.engines == EngineLayout(replicas=4, data_parallel_size=4, engine_ranks=32)


def test_engines_on_their_own_nodes_come_out_of_the_cluster(glm52):
    plan = glm52(9, "policy.generation.colocated={enabled:false,resources:{num_nodes:1}}")
    assert (plan.policy.ranks, plan.engines.ranks, plan.devices) == (64, 8, 72)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (megatron(tp=2), "does not divide the policy's 1 ranks"),
        ([*megatron(tp=3), "cluster.cpu_ranks=3"], "4 attention heads"),
        ([*megatron(ep=8), "cluster.cpu_ranks=8"], "4 experts"),
        (megatron(first=2), "only one stage"),
        (megatron(mtp_num_layers=1), "a weight for its loss"),
        ([*megatron(tp=4), "cluster={num_nodes:2,gpus_per_node:2}"], "within a node"),
        (["cluster={gpus_per_node:1,cpu_ranks:2}"], "only without GPUs"),
        (["cluster.gpus_per_node=1", "policy.generation.colocated.enabled=false"], "not colocated"),
        ([f"{VLLM}.tensor_parallel_size=2"], "embedded engine runs on one device"),
        (["policy.generation.backend=vllm"], "no sparse attention on a CPU"),
        (["policy.generation.backend=vllm", "+policy.generation.vllm_kwargs.dtype=half"], "vllm_cfg.precision"),
        (["policy.generation.stop_token_ids=[8]"], "only 8 tokens"),
        (["policy.max_total_sequence_length=5000", "policy.sequence_packing.enabled=false"], "context is 4096"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(overrides, expected):
    with pytest.raises(UserError, match=expected):
        make_plan(tiny(*overrides))


@pytest.mark.parametrize(
    ("recipe", "data_ranks", "replicas"),
    [
        ("grpo_math_1B_megatron", 1, 1),
        ("grpo-glm5.1-64n8g-megatron", 8, 4),
        ("grpo-glm5.2-64n8g-megatron-6K-colocated", 4, 4),
        ("grpo-glm5.2-72n8g-megatron-noncolocated", 1, 1),
        ("grpo-glm5.2-5layer-1n4g-megatron", 1, 1),
        ("grpo-glm4.7-flash-1n8g-megatron", 1, 2),
    ],
)
def test_a_shipped_recipe_has_a_valid_plan(recipe, data_ranks, replicas):
    plan = Subject(recipe).diagnose().plan
    assert (plan.policy.data, plan.engines.replicas) == (data_ranks, replicas)
