"""Teacher log-probabilities: what a teacher computes for each label, and the policy's KL divergence from that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.losses.distillation import divergences
from nemo_rl.policy.layers.head import HeadInputs
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import TeacherLogprobs

Parts = tuple[Tensor, ...]  # each [this context rank's labels, ...]


@dataclass(frozen=True)
class KlEstimator(ABC):
    """One for each value of `on_policy_distillation.kl_over`."""

    config: DistillationConfig
    heads: Sequence[Tensor]  # by teacher, sharded like the policy's head; only `Vocabulary` has them

    def teacher_logprobs(self, inputs: HeadInputs, teacher: int, temperature: float) -> dict[int, TeacherLogprobs]:
        """Runs on a teacher's last stage. The result is by sample."""
        batch = inputs.batch.micro_batch
        parts = [batch.split(_to_numpy(inputs.all_gather(part))) for part in self._parts(inputs, temperature)]
        return {sample: TeacherLogprobs(teacher, tuple(part[sample] for part in parts)) for sample in batch.samples}

    def teacher_kl(self, inputs: HeadInputs, temperature: float, logprobs: Tensor) -> Tensor:
        """Runs on the policy's last stage. Returns the divergence at each label, given the policy's `logprobs`."""
        batch, result = inputs.batch.micro_batch, torch.zeros_like(logprobs)
        teachers = np.array([sample.teacher for sample in batch.teacher_logprobs])[batch.sample_index]
        for teacher in np.unique(teachers).tolist():
            mask = teachers == teacher
            selected, to_device = inputs.select(mask), inputs.batch.tensor
            indices = (mask.cumsum() - 1)[selected.local]  # among this teacher's labels
            by_sample = (sample.parts for sample in batch.teacher_logprobs if sample.teacher == teacher)
            parts = tuple(to_device(np.concatenate(part)[indices]) for part in zip(*by_sample, strict=True))
            student = logprobs.detach()[to_device(selected.local)]
            result = result + selected.all_gather(self._kl(selected, temperature, teacher, parts, student))
        return result

    @abstractmethod
    def _parts(self, inputs: HeadInputs, temperature: float) -> Parts: ...

    @abstractmethod
    def _kl(self, inputs: HeadInputs, temperature: float, teacher: int, parts: Parts, student: Tensor) -> Tensor: ...

    def _mixed(self, forward: Tensor, reverse: Tensor) -> Tensor:
        return torch.lerp(reverse, forward, self.config.forward_share)


class SampledToken(KlEstimator):
    """The reverse KL's estimate log(student / teacher). It has no gradient: the loss uses it as an advantage."""

    def _parts(self, inputs: HeadInputs, temperature: float) -> Parts:
        return (inputs.logprobs(inputs.batch.micro_batch.labels, Sampling(temperature))[:, 0],)

    def _kl(self, inputs: HeadInputs, temperature: float, teacher: int, parts: Parts, student: Tensor) -> Tensor:
        return student - parts[0]


class TopK(KlEstimator):
    """The KL divergence over the teacher's top k tokens, with all other tokens as one more outcome."""

    def _parts(self, inputs: HeadInputs, temperature: float) -> Parts:
        distributions = inputs.distributions(temperature)
        tokens = distributions.top_k(self.config.topk_logits_k).int()
        return tokens, distributions.top_k_logprobs(tokens)

    def _kl(self, inputs: HeadInputs, temperature: float, teacher: int, parts: Parts, student: Tensor) -> Tensor:
        tokens, logprobs = parts
        return self._mixed(*divergences(inputs.distributions(temperature).top_k_logprobs(tokens), logprobs))


class Vocabulary(KlEstimator):
    """The exact KL divergence. A teacher sends its final hidden states, which are far smaller than its logits."""

    def _parts(self, inputs: HeadInputs, temperature: float) -> Parts:
        return (inputs.states,)

    def _kl(self, inputs: HeadInputs, temperature: float, teacher: int, parts: Parts, student: Tensor) -> Tensor:
        head = self.heads[teacher]
        return self._mixed(*inputs.distributions(temperature).divergences(parts[0].view(head.dtype), head))


ESTIMATORS: dict[str, type[KlEstimator]] = {"sampled_token": SampledToken, "top_k": TopK, "vocabulary": Vocabulary}


def _to_numpy(values: Tensor) -> np.ndarray:
    """numpy has no bfloat16, so its bits travel as integers."""
    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).cpu().numpy()
