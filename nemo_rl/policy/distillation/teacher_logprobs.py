"""What a teacher hands to the policy about each target, and how the policy measures its distance from that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.losses.distillation import divergences
from nemo_rl.policy.layers.head import Readout
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import TeacherLogprobs

Parts = tuple[Tensor, ...]  # each [this context rank's targets, ...]


@dataclass(frozen=True)
class Method(ABC):
    config: DistillationConfig
    heads: Sequence[Tensor]  # by teacher, divided as the policy's is; only `Vocabulary` has them

    def write(self, readout: Readout, teacher: int, temperature: float) -> dict[int, TeacherLogprobs]:
        """On a teacher's last stage: by sample."""
        batch = readout.rows.batch
        parts = [batch.split(_to_numpy(readout.whole(part))) for part in self._parts(readout, temperature)]
        return {sample: TeacherLogprobs(teacher, tuple(part[sample] for part in parts)) for sample in batch.samples}

    def read(self, readout: Readout, temperature: float, logprobs: Tensor) -> Tensor:
        """On the policy's: [targets], the divergence at each. `logprobs` are those of the targets themselves."""
        batch, result = readout.rows.batch, torch.zeros_like(logprobs)
        teachers = np.array([sample.teacher for sample in batch.teacher_logprobs])[batch.sample_index]
        for teacher in np.unique(teachers).tolist():
            is_taught, own = teachers == teacher, readout.only(teachers == teacher)
            places = (is_taught.cumsum() - 1)[own.ours]
            columns = zip(
                *(sample.parts for sample in batch.teacher_logprobs if sample.teacher == teacher), strict=True
            )
            parts = tuple(own.rows.tensor(np.concatenate(column)[places]) for column in columns)
            chosen = logprobs.detach()[own.rows.tensor(own.ours)]
            result = result + own.whole(self._divergence(own, temperature, teacher, parts, chosen))
        return result

    @abstractmethod
    def _parts(self, readout: Readout, temperature: float) -> Parts: ...

    @abstractmethod
    def _divergence(self, own: Readout, temperature: float, teacher: int, parts: Parts, chosen: Tensor) -> Tensor: ...

    def _mixed(self, forward: Tensor, reverse: Tensor) -> Tensor:
        return torch.lerp(reverse, forward, self.config.forward_share)


class SampledToken(Method):
    """An estimate without a gradient: the loss makes an advantage of it."""

    def _parts(self, readout: Readout, temperature: float) -> Parts:
        return (readout.logprobs(readout.rows.batch.labels, Sampling(temperature))[:, 0],)

    def _divergence(self, own: Readout, temperature: float, teacher: int, parts: Parts, chosen: Tensor) -> Tensor:
        return chosen - parts[0]


class TopK(Method):
    def _parts(self, readout: Readout, temperature: float) -> Parts:
        distributions = readout.distributions(temperature)
        tokens = distributions.likeliest(self.config.topk_logits_k).int()
        return tokens, distributions.coarse(tokens)

    def _divergence(self, own: Readout, temperature: float, teacher: int, parts: Parts, chosen: Tensor) -> Tensor:
        tokens, logprobs = parts
        return self._mixed(*divergences(own.distributions(temperature).coarse(tokens), logprobs))


class Vocabulary(Method):
    """A teacher's final states are far smaller than its logits, which the policy makes from them with its head."""

    def _parts(self, readout: Readout, temperature: float) -> Parts:
        return (readout.states,)

    def _divergence(self, own: Readout, temperature: float, teacher: int, parts: Parts, chosen: Tensor) -> Tensor:
        head = self.heads[teacher]
        return self._mixed(*own.distributions(temperature).divergences(parts[0].view(head.dtype), head))


METHODS: dict[str, type[Method]] = {"sampled_token": SampledToken, "top_k": TopK, "vocabulary": Vocabulary}


def _to_numpy(values: Tensor) -> np.ndarray:
    """numpy has no bfloat16, so its bits travel as integers."""
    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).cpu().numpy()
