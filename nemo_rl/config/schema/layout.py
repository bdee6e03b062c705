from pydantic import PositiveInt

from nemo_rl.config.schema.section import Section


class LayoutConfig(Section):
    """The parallel layout of any model on the policy's ranks."""

    tensor_model_parallel_size: PositiveInt = 1
    pipeline_model_parallel_size: PositiveInt = 1
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    """The first and last pipeline stages can be sized. The other stages share the remaining layers equally."""
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    """Interleave the pipeline: each stage holds this many chunks of layers, which divides the bubble by as much."""
    pipeline_model_parallel_layout: str | None = None
    """The layers of every chunk, in Megatron's notation, as in `Et*6|(t*4|)*14t*16L`. See parallelism.md."""
    context_parallel_size: PositiveInt = 1
    """Each micro-batch's tokens are split over this many ranks."""
    expert_model_parallel_size: PositiveInt = 1
    """A MoE layer's experts are split over this many of a stage's tensor-, context- and data-parallel ranks."""
    expert_tensor_parallel_size: PositiveInt = 1
    """Each expert's matrices are split over this many ranks."""
