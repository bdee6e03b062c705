"""What a refit carries. Each set of weights is sent, and verified, by itself."""

from enum import Enum

from nemo_rl.models.model import Model
from nemo_rl.models.table import Weight


class WeightSet(Enum):
    MODEL = "model"
    DRAFT = "draft"  # the MTP layer, for speculative decoding
    ADAPTER = "adapter"  # its factors, and the merged weights of the targets that the engine cannot adapt


def weight_sets_of(model: Model, drafts: bool) -> dict[WeightSet, list[Weight]]:
    weight_sets = {WeightSet.MODEL: model.weights}
    if drafts:
        mtp_layer = model.architecture.num_layers
        weight_sets[WeightSet.DRAFT] = [w for w in model.weights_with_mtp(1) if w.layer == mtp_layer]
    if lora := model.lora:
        factors = lora.factors(weight for weight in model.weights if not lora.merges(weight))
        weight_sets[WeightSet.ADAPTER] = [*factors, *filter(lora.merges, model.weights)]
    return weight_sets
