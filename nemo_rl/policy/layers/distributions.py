"""Whole next-token distributions, from logits that are made for one slice of a rank's vocabulary at a time.

A slice leaves a few numbers for each row, and its logits are made again in the backward pass. Ranks exchange only
those numbers, and outside what is recomputed.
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

_again: Callable[..., Tensor] = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
_ALIGNMENT = 128


@dataclass(frozen=True)
class Distributions:
    """One for each row of `states`. Every tensor rank gets the same results."""

    states: Tensor  # [rows, hidden]
    head: Tensor  # [this rank's vocabulary, hidden]
    temperature: float
    vocabulary: Axis
    chunk: int | None  # as many logits are worked on at once as so many rows have

    def likeliest(self, k: int) -> Tensor:
        """[rows, k] token ids."""
        parts = self.states.split(max(1, self._at_once // len(self.head)))
        best = [F.linear(rows, self.head).topk(min(k, len(self.head))) for rows in parts]
        logits = self.vocabulary.gather(torch.cat([own.values for own in best]).T).T
        tokens = self.vocabulary.gather(torch.cat([own.indices for own in best]).T + self._first).T
        order = logits.sort(dim=1, descending=True, stable=True).indices  # so that all ranks break ties alike
        return tokens.gather(1, order[:, :k])

    def coarse(self, tokens: Tensor) -> Tensor:
        """[rows, k + 1]: the log-probabilities of `tokens`, then of all others together.

        The last is summed from its own logits. One minus the others would round to 0 for a confident model.
        """
        states, start = self.states.float(), self._first  # the slices' gradients add up in float32
        chosen, others = states.new_zeros(tokens.shape), []
        for head in self._slices(self.head):
            terms = _again(_chosen_and_others, states, head, tokens, start, self.temperature)
            chosen, start = chosen + terms[:, :-1], start + len(head)
            others.append(terms[:, -1].clone())
        rest, _ = self._merged(torch.stack(others))
        return torch.cat([self.vocabulary.sum(chosen), rest[:, None]], 1).log_softmax(1)

    def divergences(self, states: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """[rows] each: the forward and the reverse KL divergence from a teacher with those states and that head."""
        own = self.states.float()
        terms = [
            _again(_log_sums_and_gaps, own, ours, states, theirs, self.temperature)
            for ours, theirs in zip(self._slices(self.head), self._slices(head), strict=True)
        ]
        log_sums, gaps = torch.stack(terms, 1)  # each [slices, student or teacher, rows]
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
        """Over slices and ranks: the log-sum-exp, and a function that weighs the slices' means into one."""
        peak = self.vocabulary.max(log_sums.amax(0))
        masses = (log_sums - peak).exp()
        # A rank's own terms must not depend on a sum over ranks, whose gradient would then be only this rank's part.
        total = self.vocabulary.sum(masses.sum(0))
        return peak + total.log(), lambda means: self.vocabulary.sum((masses * means).sum(0)) / total


def _logits(states: Tensor, head: Tensor, temperature: float) -> Tensor:
    return F.linear(states.to(head.dtype), head).float() / temperature


def _chosen_and_others(states: Tensor, head: Tensor, tokens: Tensor, start: int, temperature: float) -> Tensor:
    """[rows, k + 1]: the logits of `tokens`, or 0 for one that is in another slice, and the others' log-sum-exp."""
    logits, columns = F.pad(_logits(states, head, temperature), (0, 1)), tokens.long() - start
    places = columns.where((columns >= 0) & (columns < len(head)), len(head))
    others = logits.scatter(1, places, torch.finfo(logits.dtype).min)[:, :-1]
    return torch.cat([logits.gather(1, places), others.logsumexp(1, keepdim=True)], 1)


def _log_sums_and_gaps(states: Tensor, head: Tensor, theirs: Tensor, their_head: Tensor, temperature: float) -> Tensor:
    """[2, student or teacher, rows]: the log-sum-exp, and the mean of the student's logit less the teacher's."""
    student, teacher = _logits(states, head, temperature), _logits(theirs, their_head, temperature)
    gap = student - teacher
    means = [(logits.softmax(1) * gap).sum(1) for logits in (student, teacher)]
    return torch.stack([student.logsumexp(1), teacher.logsumexp(1), *means]).unflatten(0, (2, 2))
