"""Stands in for the policy when a model is only scored: it reads tensors from disk as a refit asks for them."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from nemo_rl.checkpointing.tensors import StoredTensors, read_tensor
from nemo_rl.models.model import Model
from nemo_rl.refit.routes import Part
from nemo_rl.refit.source import Membership, WeightSource


class _OnDemand(Mapping[str, Tensor]):
    def __init__(self, names: list[str], read: Callable[[str], Tensor]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class StoredWeights(WeightSource):
    def __init__(self, member: Membership, model: Model, source: Path | dict[str, Path]) -> None:
        """`source` is a checkpoint's folder of tensors, or the safetensors file of each name."""
        super().__init__(member)
        names = [weight.name for weight in model.weights[member.rank :: member.ranks]]
        read = (
            StoredTensors(source, set(names)).read
            if isinstance(source, Path)
            else lambda name: read_tensor(source[name], name)
        )
        self._tensors = _OnDemand(names, read)

    def holdings(self) -> dict[str, Part]:
        return dict.fromkeys(self._tensors, Part(0, 1))

    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors
