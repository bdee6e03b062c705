import json
import os
import subprocess
import sys
from pathlib import Path

from nemo_rl.config import load_config
from nemo_rl.distributed.network import LOOPBACK

ROOT = Path(__file__).parents[2]
HUNG_AFTER_S = 900  # on two busy cores, vLLM alone can take minutes to start
TINY = "grpo-glm5.2-tiny-1n0g-megatron"
FLAGSHIP = "grpo-glm5.1-64n8g-megatron"
NEMO_RL = [sys.executable, "-c", "from nemo_rl.cli.main import main; main()"]
SHORT = [
    "grpo.max_num_steps=2",
    "grpo.num_prompts_per_step=4",
    "grpo.num_generations_per_prompt=8",
    "grpo.val_at_start=false",
    "grpo.val_at_end=false",
]
REPLAY = ["policy.router_replay.enabled=true"]
FP8 = ["policy.generation.vllm_cfg.precision=fp8", "loss_fn.use_importance_sampling_correction=true"]
FSDP = ["policy.megatron_cfg.distributed_data_parallel_config.use_custom_fsdp=true"]
SMALL_BUCKETS = ["policy.megatron_cfg.distributed_data_parallel_config.bucket_size=5000"]
_AXES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
    "layout": "pipeline_model_parallel_layout",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "first": "num_layers_in_first_pipeline_stage",
}


def tiny(*overrides):
    return load_config(TINY, overrides)


def megatron(**settings):
    """Overrides of policy.megatron_cfg, with short names for the axes."""
    return [f"policy.megatron_cfg.{_AXES.get(name, name)}={value}" for name, value in settings.items()]


def lora(**settings):
    peft = {f"peft.{name}": value for name, value in ({"enabled": "true"} | settings).items()}
    return megatron(freeze_moe_router="true", **peft)


def on_checkpoint(folder):
    return [f"policy.model_name={folder}", "policy.random_init=false", "policy.tokenizer.name=bytes"]


def command(log_dir, *overrides, recipe=TINY, script=ROOT / "examples" / "run_grpo.py"):
    return [sys.executable, str(script), "--config", recipe, f"logger.log_dir={log_dir}", *overrides]


def environment():
    """As a user's shell has it: the product must set the network switches itself."""
    ours = ("RAY_", "TRITON_INTERPRET", "TORCHDYNAMO_DISABLE", "VLLM_NO_USAGE_STATS", *LOOPBACK)
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def run(arguments, timeout=HUNG_AFTER_S, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, env=environment(), **options)


def train(log_dir, *overrides, **options):
    """The run's metrics, one mapping a step."""
    result = run(command(log_dir, *overrides, **options))
    assert result.returncode == 0, result.stdout + result.stderr
    return read_metrics(log_dir)


def read_metrics(log_dir):
    *whole, _being_written = (Path(log_dir) / "metrics.jsonl").read_text().split("\n")
    return [json.loads(line) for line in whole]


def series(metrics, name):
    return [row[name] for row in metrics if name in row]


def broken(engine, log_dir, *overrides):
    """The command for a run with one of the engines of faults.py or vllm_faults.py."""
    python, script, *rest = command(log_dir, *SHORT, *overrides, script=ROOT / "tests" / "support" / "faults.py")
    return [python, script, f"tests.support.{engine}", *rest]


def failure(arguments, status=1):
    result = run(arguments)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result.stderr
