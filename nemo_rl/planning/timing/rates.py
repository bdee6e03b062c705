"""What a GPU achieves, as a share of its data sheet."""

from dataclasses import dataclass

from nemo_rl.planning.hardware import Gpu

# Fitted to the kernels' times and the SFT profile on one H200, in docs/performance.md.
PRODUCTS, ATTENTION, MEMORY = 0.73, 0.2, 0.8
FP8_SPEED_UP = 1.6  # of a product
TILE_KEYS = 256  # the keys that a query pays for beyond those it sees, since attention works in tiles
OUTPUT_BYTES = 17  # moved outside the products, forward and backward, for each value that a matrix gives
GRADIENT_BYTES, OPTIMIZER_BYTES, CONVERSION_BYTES = 10, 40, 3.3  # for each weight: a micro-batch, an update, a product
# Fitted to vLLM's whole steps on one H200: its scheduler's seconds for a decoding step, and for each sequence in it.
SCHEDULING, SCHEDULING_EACH = 2e-3, 17e-6

# Assumed. Nothing has run on several GPUs.
LINKS = 0.7
LATENCY_IN_A_NODE, LATENCY_BETWEEN_NODES = 10e-6, 40e-6  # of a collective
LAUNCHING = 4e-3  # the host's seconds for a layer, forward and backward
EAGER_LAYER = 0.5e-3  # and for a layer of a decoding step without CUDA graphs


@dataclass(frozen=True)
class Rates:
    gpu: Gpu
    gpus_per_node: int
    item_bytes: int

    def of_products(self, flops: float) -> float:
        return flops / (PRODUCTS * self._peak)

    def of_attention(self, flops: float) -> float:
        return flops / (ATTENTION * self._peak)

    def of_memory(self, moved: float) -> float:
        return moved / (MEMORY * self.gpu.bandwidth)

    def of_collective(self, each: float, ranks: int, span: int) -> float:
        """Each rank holds `each` bytes, and exchanges all but its own part. The ranks lie within `span` neighbours."""
        if ranks == 1:
            return 0
        if span <= self.gpus_per_node:
            return LATENCY_IN_A_NODE + each * (1 - 1 / ranks) / (LINKS * self.gpu.link)
        return LATENCY_BETWEEN_NODES + each * (1 - 1 / ranks) / (LINKS * self.gpu.network)

    @property
    def _peak(self) -> float:
        return self.gpu.flops if self.item_bytes < 4 else self.gpu.flops / 15  # float32 has no tensor cores
