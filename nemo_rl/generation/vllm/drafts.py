"""Watching speculative decoding. A wrong draft changes no sample, so the guard cannot find one."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from nemo_rl.generation.vllm.extension import RefitExtension
from nemo_rl.refit.checksum import checksums


class EagleExtension(RefitExtension):
    def draft_checksums(self: Any) -> list[int]:
        """Of the draft's own parameters. It may share the policy's embedding and head, which refits change."""
        shared = set(self.get_model().parameters())
        return checksums((own for own in self.get_draft_model().parameters() if own not in shared), self.device)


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
