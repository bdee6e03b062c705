from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.section import Section, inert, only


class GpuMonitoringConfig(Section):
    collection_interval: PositiveFloat = 10
    """Each node reads its GPU and memory use every this many seconds."""
    flush_interval: PositiveFloat = 10
    """Each node sends its readings to the driver every this many seconds."""


class WandbConfig(Section):
    project: str = "grpo-dev"
    name: str = "grpo-dev-logger"
    entity: str | None = None
    log_nemo_gym_full_result_tables: Any = inert("NeMo Gym is not used")


class LoggerConfig(Section):
    log_dir: str = "logs"
    """This folder holds `metrics.jsonl`, and a folder `exp_001`, `exp_002`, ... for each launch."""
    num_val_samples_to_print: NonNegativeInt = 0
    tensorboard_enabled: bool = False
    wandb_enabled: bool = False
    wandb: WandbConfig
    monitor_gpus: bool = True
    """Log every node's GPU memory, GPU utilisation and host memory. Without GPUs, only host memory is logged."""
    trace_steps: tuple[PositiveInt, ...] = ()
    """Write a profiler trace of these steps' updates, from one rank of each pipeline stage."""
    trace_all_ranks: bool = False
    """Trace every policy rank at those steps, as when one of them is slow."""
    gpu_monitoring: GpuMonitoringConfig

    mlflow_enabled: Any = only(False, "MLflow is not supported")
    swanlab_enabled: Any = only(False, "SwanLab is not supported")
    mlflow: Any = inert("MLflow is not supported")
    swanlab: Any = inert("SwanLab is not supported")
    tensorboard: Any = inert("TensorBoard needs no settings")
