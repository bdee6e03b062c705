from typing import Any

from pydantic import NonNegativeInt

from nemo_rl.config.schema.section import Section, inert, only

_NO_GPU_MONITOR = "GPU counters are not collected"


class WandbConfig(Section):
    project: str = "grpo-dev"
    name: str = "grpo-dev-logger"
    entity: str | None = None
    log_nemo_gym_full_result_tables: Any = inert("NeMo Gym is not used")


class LoggerConfig(Section):
    log_dir: str = "logs"
    """Holds `metrics.jsonl`, and a folder `exp_001`, `exp_002`, ... for each launch."""
    num_val_samples_to_print: NonNegativeInt = 0
    tensorboard_enabled: bool = False
    wandb_enabled: bool = False
    wandb: WandbConfig

    mlflow_enabled: Any = only(False, "MLflow is not supported")
    swanlab_enabled: Any = only(False, "SwanLab is not supported")
    mlflow: Any = inert("MLflow is not supported")
    swanlab: Any = inert("SwanLab is not supported")
    tensorboard: Any = inert("TensorBoard needs no settings")
    monitor_gpus: Any = inert(_NO_GPU_MONITOR)
    gpu_monitoring: Any = inert(_NO_GPU_MONITOR)
