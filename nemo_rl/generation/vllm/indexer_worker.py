"""The vLLM worker that captures the indexers' selections. indexer.py says how they travel."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.aux_output_connector import worker as aux_output
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCapturer
from vllm.v1.worker.gpu_worker import Worker

from nemo_rl.generation.selection_bits import WORD, write_bits


class CapturingWorker(Worker):
    """vLLM builds its capturer before it records CUDA graphs, which is earlier than any call to a worker extension."""

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        decoder, config = self.model_runner.get_model().model, self.vllm_config
        attentions = [layer.self_attn for layer in decoder.layers if layer.self_attn.indexer is not None]
        multiple = 2 * config.model_config.get_num_experts_per_tok()  # whole layers of experts, and of 64 bits
        words = -(-config.model_config.max_model_len // (WORD * multiple)) * multiple
        shape = config.scheduler_config.max_num_batched_tokens, len(attentions), words
        bits = torch.zeros(shape, dtype=torch.int32, device=self.device)
        for column, attention in enumerate(attentions):
            attention.register_forward_hook(partial(_record, bits[:, column]))
        aux_output.RoutedExpertsCapturer = partial(_SelectionCapturer, bits)


def _record(bits: Tensor, attention: Any, inputs: Any, output: Tensor) -> None:
    """All layers write to one buffer, so each is read at once. A CUDA graph records these kernels with the layer's."""
    write_bits(bits[: len(output)], attention.topk_indices_buffer[: len(output)])


class _SelectionCapturer(RoutedExpertsCapturer):
    def __init__(self, bits: Tensor, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._bits = bits
        layers, experts = self.device_buffer.shape[1:]
        self.shape_per_token = layers + bits[0].nbytes // (experts * self.output_dtype.itemsize), experts

    def snapshot_routing_data(self, num_tokens: int) -> Tensor:
        parts = super().snapshot_routing_data(num_tokens), self._bits[:num_tokens]
        joined = torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1)
        self._bits[:num_tokens] = 0  # a step that records nothing then fails validation
        return joined.view(self.output_dtype).unflatten(1, self.shape_per_token)
