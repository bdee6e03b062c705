"""The receiving end of a refit inside each vLLM worker, under vLLM's weight-update API.

vLLM's calls carry only plain types, so our records cross as pickles. Both ends are processes of this run.
"""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, layerwise, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from nemo_rl.errors import RunError
from nemo_rl.generation.engine import LoadSpec
from nemo_rl.generation.vllm.adapter import adapter_buffers, replace_adapter, unwrapped
from nemo_rl.generation.vllm.experts import ExpertPlacementCheck
from nemo_rl.generation.vllm.kept_sets import limit_in_worker
from nemo_rl.generation.vllm.planned import PlannedLoader
from nemo_rl.generation.vllm.reloading import finish_experts, share_scales
from nemo_rl.generation.vllm.shards import absent_layers, local_experts, local_shards
from nemo_rl.generation.vllm.stored import as_stored
from nemo_rl.models.lora import is_factor
from nemo_rl.models.names import Names, names_of
from nemo_rl.refit.plan import Destination
from nemo_rl.refit.receiver import NamedTensors, Receiver
from nemo_rl.refit.transports import device_identity
from nemo_rl.refit.weight_sets import WeightSet

TRANSPORT = "nemo_rl"


@dataclass
class _InitInfo(WeightTransferInitInfo):
    pickled: bytes


@dataclass
class _UpdateInfo(WeightTransferUpdateInfo):
    index: int


class VerifiedTransfer(WeightTransferEngine):
    init_info_cls, update_info_cls = _InitInfo, _UpdateInfo
    name: str
    worker: Any

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        self._loading: LoadSpec
        connections, self._loading = pickle.loads(init_info.pickled)
        self.receiver = Receiver(self.name, connections[self.name], self.device)
        entries = {key: [e for bucket in own for e in bucket.entries] for key, own in self.receiver.buckets.items()}
        self._sharded = {entry.name: entry for own in entries.values() for entry in own if entry.shard.count > 1}
        self._names = _names(self.model_config)
        self._planned = PlannedLoader(entries[WeightSet.MODEL], self._names, _is_gpt_oss(self.model_config))
        self._factors: dict[str, Tensor] = {}
        if (
            (held := self._loading.quantisation)
            and held.form == "fp8"
            and held.is_published
            and is_deep_gemm_e8m0_used()
        ):
            cause = "DeepGEMM would round the published FP8 base again, to scales that are powers of two"
            raise RunError(f"{cause}.\n  Remove VLLM_USE_DEEP_GEMM_E8M0 from policy.generation.vllm_cfg.env_vars.")
        self._has_quantised_base = bool(self._loading.lora and held)
        if self._loading.lora:  # it would warn of each module that an adapter's refit leaves alone
            layerwise.logger.setLevel(logging.ERROR)

    def start_weight_update(self) -> None:
        self._experts = ExpertPlacementCheck(counts_codes=self._has_quantised_base)
        with unwrapped(self.model):
            start_reload(self.model)
        self._is_planned = self.receiver.weight_set is WeightSet.MODEL and reloads_directly(self.model)
        if self._is_planned:
            self._planned.begin(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Omits the base class's wait for an accelerator: the receiver waits for whichever device it has."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        def load(tensors: NamedTensors) -> None:
            self._experts.record(tensors)
            self._load(tensors)

        self.receiver.receive(update_info.index, load)

    def finish_weight_update(self) -> None:
        with unwrapped(self.model):
            self._experts.check(self.model)
            finish_reload(self.model, self.model_config, self.device)
            if self._has_quantised_base:
                share_scales(self.model)
        if self._factors and self._loading.lora:
            replace_adapter(self.worker, self._loading.lora, self._factors)
            self._factors = {}

    def shutdown(self) -> None:
        """The buffer and the link end with the process."""

    def _load(self, tensors: NamedTensors) -> None:
        weights: NamedTensors = []
        for name, tensor in self._planned.load(tensors) if self._is_planned else tensors:
            if is_factor(name):
                self._factors[name] = tensor.clone()
                continue
            # A layer-wise reload keeps tensors until their layer is whole, and the buffer is reused before that.
            tensor = tensor if reloads_directly(self.model) else tensor.clone()
            weights += as_stored(name, tensor, self._sharded.get(name), _is_gpt_oss(self.model_config))
        if not weights:
            return
        with unwrapped(self.model):
            self.model.load_weights([(self._names.published(name), tensor) for name, tensor in weights])
            if self._has_quantised_base:
                finish_experts(self.model, self._names.published(tensors[-1][0]))


WeightTransferEngineFactory.register_engine(TRANSPORT, VerifiedTransfer)


class RefitExtension:
    """The worker extension, whose methods vLLM mixes into its worker class."""

    def limit_kept_sets(self: Any, limit: int) -> None:
        limit_in_worker(limit)

    def refit_destination(self: Any, engine: str) -> bytes:
        transfer = self.weight_transfer_engine
        transfer.name, transfer.worker = f"{engine} worker {self.rank}", self
        with unwrapped(model := self.get_model()):
            shards = {} if _is_gpt_oss(self.model_config) else local_shards(model)  # its loader slices for itself
        names, distinct = _names(self.model_config), {shard: shard for shard in shards.values()}  # to pickle each once
        shards = {names.of_published(module): distinct[shard] for module, shard in shards.items()}
        layout, device = (local_experts(model), shards, absent_layers(model)), device_identity(self.device)
        in_fp8 = self.model_config.quantization == "fp8"
        return pickle.dumps(Destination(transfer.name, device, *layout, in_fp8 and is_deep_gemm_e8m0_used()))

    def refit_begin(self: Any, weight_set: str) -> None:
        parameters = _parameters(self.get_model(), self.model_config)
        self.weight_transfer_engine.receiver.begin(WeightSet(weight_set), parameters)

    def refit_receipt(self: Any) -> bytes:
        receiver = self.weight_transfer_engine.receiver
        model = self.get_draft_model() if receiver.weight_set is WeightSet.DRAFT else self.get_model()
        # A draft model shares the embedding and head, whose changes would hide that its other weights are stale.
        shared = set(self.get_model().parameters()) if receiver.weight_set is WeightSet.DRAFT else ()
        parameters = ((name, own) for name, own in _parameters(model, self.model_config) if own not in shared)
        return pickle.dumps(receiver.receipt(parameters, adapter_buffers(model)))


def _parameters(model: nn.Module, model_config: Any) -> Iterator[tuple[str, Tensor]]:
    names = _names(model_config)
    return ((names.of_published(name), parameter) for name, parameter in model.named_parameters())


def _names(model_config: Any) -> Names:
    return names_of(model_config.hf_config.model_type)


def _is_gpt_oss(model_config: Any) -> bool:
    return bool(model_config.hf_config.model_type == "gpt_oss")
