"""Speculative decoding's acceptance rate. A wrong draft model changes no sample, so only this rate can show one."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase


class DraftCounter(StatLoggerBase):
    def __init__(self) -> None:
        self._accepted = self._drafted = 0

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if drafts := scheduler_stats and scheduler_stats.spec_decoding_stats:
            self._accepted += drafts.num_accepted_tokens
            self._drafted += drafts.num_draft_tokens

    def log_engine_initialized(self) -> None:
        pass

    def take(self) -> tuple[int, int]:
        counts, self._accepted, self._drafted = (self._accepted, self._drafted), 0, 0
        return counts
