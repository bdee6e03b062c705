"""What runs inside each vLLM worker: our transport, under vLLM's own weight-update API.

vLLM's calls carry only plain types, so our records cross as pickles. Both ends are processes of this run.
"""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from nemo_rl.refit.receiver import NamedTensors, Receiver
from nemo_rl.refit.routes import Destination
from nemo_rl.refit.transports import device_identity

TRANSPORT = "nemo_rl"


@dataclass
class _Connections(WeightTransferInitInfo):
    pickled: bytes


@dataclass
class _Round(WeightTransferUpdateInfo):
    index: int


class VerifiedTransfer(WeightTransferEngine):
    init_info_cls, update_info_cls = _Connections, _Round
    name: str

    def init_transfer_engine(self, init_info: _Connections) -> None:
        self.receiver = Receiver(self.name, pickle.loads(init_info.pickled)[self.name], self.device)

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """As the base class, less its wait for an accelerator: the receiver waits for whichever device it has."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Round) -> None:
        self.receiver.receive(update_info.index, self._load)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """The buffer and the link end with the process."""

    def _load(self, tensors: NamedTensors) -> None:
        # A layer-wise reload keeps tensors until their layer is whole, and the buffer is reused before that.
        kept = tensors if reloads_directly(self.model) else [(name, tensor.clone()) for name, tensor in tensors]
        self.model.load_weights(kept)


WeightTransferEngineFactory.register_engine(TRANSPORT, VerifiedTransfer)


class RefitExtension:
    """vLLM mixes this into its worker class."""

    def refit_destination(self: Any, engine: str) -> bytes:
        name = self.weight_transfer_engine.name = f"{engine} worker {self.rank}"
        return pickle.dumps(Destination(name, device_identity(self.device), _own_experts(self.get_model())))

    def refit_receipt(self: Any) -> bytes:
        return pickle.dumps(self.weight_transfer_engine.receiver.receipt(self.get_model().parameters()))


def _own_experts(model: torch.nn.Module) -> frozenset[int] | None:
    """Under expert parallelism, a layer's map has -1 for the experts of other ranks."""
    maps = [own for module in model.modules() if (own := getattr(module, "expert_map", None)) is not None]
    return frozenset(expert for own in maps for expert in (own >= 0).nonzero()[:, 0].tolist()) if maps else None
