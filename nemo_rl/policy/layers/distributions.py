"""Full next-token distributions for distillation, computed for one slice of a rank's vocabulary at a time.

A slice leaves a few numbers for each token, and its logits are recomputed in the backward pass. Ranks exchange only
those numbers, and outside the recomputation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.planning.teacher_memory import COMPARED_AT_ONCE
from nemo_rl.policy.layers.mesh import Axis

recomputed: Callable[..., Tensor] = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
_ALIGNMENT = 128


@dataclass(frozen=True)
class Distributions:
    """One distribution for each token of `states`. Every tensor rank gets the same results."""

    states: Tensor  # [tokens, hidden]
    head: Tensor  # [this rank's vocabulary, hidden]
    temperature: float
    vocabulary: Axis
    chunk: int | None  # at most this many tokens' worth of logits exist at once

    def top_k(self, k: int) -> Tensor:
        """Returns [tokens, k]: the ids of the k likeliest next tokens."""
        parts = self.states.split(max(1, self._at_once // len(self.head)))
        best = [F.linear(part, self.head).topk(min(k, len(self.head))) for part in parts]
        logits = self.vocabulary.all_gather(torch.cat([top.values for top in best]).T).T
        tokens = self.vocabulary.all_gather(torch.cat([top.indices for top in best]).T + self._first).T
        order = logits.sort(dim=1, descending=True, stable=True).indices  # so that all ranks break ties alike
        return tokens.gather(1, order[:, :k])

    def top_k_logprobs(self, tokens: Tensor) -> Tensor:
        """Returns [tokens, k + 1]: the log-probabilities of the ids in `tokens`, then of all other ids together.

        The last is summed from the other logits. One minus the top k would round to 0 for a confident model.
        """
        states, start = self.states.float(), self._first  # the slices' gradients add up in float32
        chosen, others = states.new_zeros(tokens.shape), []
        for head in self._slices(self.head):
            terms = recomputed(_chosen_and_others, states, head, tokens, start, self.temperature)
            chosen, start = chosen + terms[:, :-1], start + len(head)
            others.append(terms[:, -1].clone())
        rest, _ = self._merged(torch.stack(others))
        return torch.cat([self.vocabulary.sum(chosen), rest[:, None]], 1).log_softmax(1)

    def divergences(self, teacher_states: Tensor, teacher_head: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the forward and the reverse KL divergence from the teacher over the vocabulary, each [tokens]."""
        states = self.states.float()
        terms = [
            recomputed(_log_sums_and_gaps, states, head, teacher_states, teacher_slice, self.temperature)
            for head, teacher_slice in zip(self._slices(self.head), self._slices(teacher_head), strict=True)
        ]
        log_sums, gaps = torch.stack(terms, 1)  # each [slices, student or teacher, tokens]
        (student, teacher), mean_of = self._merged(log_sums)
        students_gap, teachers_gap = mean_of(gaps)
        return student - teacher - teachers_gap, students_gap - student + teacher

    @property
    def _first(self) -> int:
        return self.vocabulary.rank * len(self.head)

    @property
    def _at_once(self) -> int:
        return self.chunk * len(self.head) if self.chunk else COMPARED_AT_ONCE

    def _slices(self, head: Tensor) -> Sequence[Tensor]:
        width = max(1, self._at_once // max(1, len(self.states)))
        return head.split(width - width % _ALIGNMENT or width)

    def _merged(self, log_sums: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns the log-sum-exp over slices and ranks, and a function that combines the slices' means."""
        peak = self.vocabulary.max(log_sums.amax(0))
        masses = (log_sums - peak).exp()
        # A rank's terms must not depend on a sum over ranks, whose gradient would then be only this rank's part.
        total = self.vocabulary.sum(masses.sum(0))
        return peak + total.log(), lambda means: self.vocabulary.sum((masses * means).sum(0)) / total


def _logits(states: Tensor, head: Tensor, temperature: float) -> Tensor:
    return F.linear(states.to(head.dtype), head).float() / temperature


def _chosen_and_others(states: Tensor, head: Tensor, tokens: Tensor, start: int, temperature: float) -> Tensor:
    """[tokens, k + 1]: the logits of `tokens`, or 0 for one that is in another slice, and the others' log-sum-exp."""
    logits, columns = F.pad(_logits(states, head, temperature), (0, 1)), tokens.long() - start
    indices = columns.where((columns >= 0) & (columns < len(head)), len(head))
    others = logits.scatter(1, indices, torch.finfo(logits.dtype).min)[:, :-1]
    return torch.cat([logits.gather(1, indices), others.logsumexp(1, keepdim=True)], 1)


def _log_sums_and_gaps(
    states: Tensor, head: Tensor, teacher_states: Tensor, teacher_head: Tensor, temperature: float
) -> Tensor:
    """[2, student or teacher, tokens]: the log-sum-exp, and the mean of the student's logit less the teacher's."""
    student, teacher = _logits(states, head, temperature), _logits(teacher_states, teacher_head, temperature)
    gap = student - teacher
    means = [(logits.softmax(1) * gap).sum(1) for logits in (student, teacher)]
    return torch.stack([student.logsumexp(1), teacher.logsumexp(1), *means]).unflatten(0, (2, 2))
