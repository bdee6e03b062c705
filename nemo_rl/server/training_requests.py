"""`forward`, `forward_backward` and `optim_step`: from the SDK's messages to what the policy takes, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from google.protobuf.message import DecodeError
from tinker import types
from tinker.proto import tinker_public_pb2 as wire

from nemo_rl.policy.lora.pool_worker import AdamSettings
from nemo_rl.records.trajectory import Floats, Sample
from nemo_rl.server.errors import ApiError, unsupported
from nemo_rl.server.losses import INPUTS, TokenLoss
from nemo_rl.server.served_model import ServedModel

_LABELS = "target_tokens"
_DTYPES = {wire.DTYPE_FLOAT32: np.float32, wire.DTYPE_INT64: np.int64, wire.DTYPE_INT32: np.int32}
_PPO_SETTINGS = ("clip_low_threshold", "clip_high_threshold")
_BELOW_ONE = 1 - 1e-7
_ADAM_RANGES = {
    "learning_rate": (0, 10),
    "beta1": (0, _BELOW_ONE),
    "beta2": (0, _BELOW_ONE),
    "eps": (1e-30, 10),  # with less, an element without a gradient would become 0 / 0
    "weight_decay": (0, 10),
    "grad_clip_norm": (0, math.inf),
}


@dataclass(frozen=True)
class ForwardRequest:
    samples: list[Sample]
    loss: TokenLoss
    has_backward: bool

    def loss_of(self, logprobs: Sequence[Floats]) -> float:
        def joined(arrays: Sequence[Floats]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(arrays, dtype=np.float64))

        inputs = {name: joined([s.columns[name] for s in self.samples]) for name in INPUTS[self.loss.name]}
        return float(self.loss.total(joined(logprobs), inputs))


def parse_forward_request(body: bytes) -> wire.ForwardBackwardRequest:
    try:
        return wire.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise ApiError("The body is not a ForwardBackwardRequest in protobuf.", "Use tinker 0.43.") from None


def read_forward_request(request: wire.ForwardBackwardRequest, served: ServedModel) -> ForwardRequest:
    if request.head_losses or any(datum.head_loss_fn_inputs for datum in request.data):
        raise unsupported("losses on further heads")
    if not request.data:
        raise ApiError("The request has no data.", "Send at least one datum.")
    loss = _loss(request)
    samples = [_sample(datum, f"Datum {index}", loss, served) for index, datum in enumerate(request.data)]
    return ForwardRequest(samples, loss, not request.forward_only)


def forward_response(logprobs: Sequence[Floats], loss: float) -> bytes:
    offsets = np.cumsum([0, *(4 * len(datum) for datum in logprobs)], dtype=np.int64).tobytes()
    data = np.concatenate(logprobs, dtype=np.float32).tobytes()
    values = wire.BatchedTensor(data=data, offsets=offsets, dtype=wire.DTYPE_FLOAT32)
    response = wire.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    response.loss_fn_outputs.add(fields={"logprobs": values}, num_datums=len(logprobs))
    return bytes(response.SerializeToString())


def read_adam(params: object) -> AdamSettings:
    if not isinstance(params, types.AdamParams):
        raise unsupported("optimizers other than AdamW", "Pass AdamParams.")
    for name, (least, most) in _ADAM_RANGES.items():
        if not least <= getattr(params, name) <= most:
            raise ApiError(f"{name} is {getattr(params, name):g}.", f"Use a value from {least:g} to {most:.7g}.")
    return AdamSettings(*(getattr(params, name) for name in _ADAM_RANGES))


def check_optimizer(config: types.OptimizerConfig | None) -> None:
    if config is not None and config.model_dump() != {"type": "adamw"}:
        raise unsupported("optimizers other than AdamW")


def _loss(request: wire.ForwardBackwardRequest) -> TokenLoss:
    if request.loss_fn not in INPUTS:
        raise unsupported(f"the loss {request.loss_fn[:80]!r}", f"Use {', '.join(INPUTS)} or forward_backward_custom.")
    settings = dict(request.loss_fn_config)
    settings |= {name: v.number if v.HasField("number") else math.nan for name, v in request.loss_fn_config_v2.items()}
    known = _PPO_SETTINGS if request.loss_fn == "ppo" else ()
    if unknown := settings.keys() - known:
        cause = f"loss_fn_config has {min(unknown)[:80]}, which {request.loss_fn} does not take."
        raise ApiError(cause, f"It takes {' and '.join(known) or 'no setting'}.")
    loss = TokenLoss(request.loss_fn, **settings)
    if not 0 <= loss.clip_low_threshold <= 1 <= loss.clip_high_threshold <= 1e30:
        raise ApiError("PPO's thresholds are bounds on the ratio itself.", "Put them around 1, such as 0.8 and 1.2.")
    return loss


def _sample(datum: wire.Datum, where: str, loss: TokenLoss, served: ServedModel) -> Sample:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise unsupported("inputs other than text")
    text = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    tokens = served.tokens(np.frombuffer(text, np.int32, len(text) // 4), where)
    if len(text) != tokens.nbytes:
        raise ApiError(f"{where} ends in the middle of a token.", "Send int32 values.")
    wanted = sorted([_LABELS, *INPUTS[loss.name]])
    if (given := sorted(datum.loss_fn_inputs)) != wanted:
        raise ApiError(f"{where} has the loss_fn_inputs {str(given)[:200]}.", f"{loss.name} takes exactly {wanted}.")
    inputs = {name: _vector(datum.loss_fn_inputs[name], f"{where}'s {name}", len(tokens)) for name in wanted}
    if (labels := inputs.pop(_LABELS)).dtype.kind != "i":
        raise ApiError(f"{where}'s {_LABELS} are not integers.", "Send them as int64.")
    columns = {name: values.astype(np.float32) for name, values in inputs.items()}
    labels, loss_mask = served.tokens(labels, f"{where}'s {_LABELS}"), np.ones(len(tokens), bool)
    # A sample's last token is never an input, so anything can stand there.
    return Sample(tokens[:1], np.roll(tokens, -1), loss_mask, columns, labels=labels)


def _vector(tensor: wire.Tensor, what: str, length: int) -> np.ndarray:
    if not tensor.HasField("dense") or len(tensor.shape) > 1 or tensor.dtype not in _DTYPES:
        remedy = "Send a dense vector of float32 or int64, with one value for each token."
        raise unsupported(f"the form of {what}", remedy)
    dtype = np.dtype(_DTYPES[tensor.dtype])
    if len(tensor.dense) != length * dtype.itemsize or list(tensor.shape) not in ([], [length]):
        cause = f"{what} has {len(tensor.dense) // dtype.itemsize} values, and its model_input {length} tokens."
        raise ApiError(cause, "Send one value for each token.")
    if not np.isfinite(values := np.frombuffer(tensor.dense, dtype)).all():
        raise ApiError(f"{what} has a value that is not finite.", "Give such tokens 0.")
    return values
