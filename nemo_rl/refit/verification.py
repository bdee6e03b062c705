"""Verifying a refit: every worker received what was sent, and its parameters changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl.errors import RunError, first_of
from nemo_rl.refit.checksum import PieceChecksums
from nemo_rl.refit.receiver import Receipt
from nemo_rl.refit.table import Integers, Inventory


class WrongRefit(RunError):
    """A check has found wrong weights. No engine's death explains that, so it is never retried."""


@dataclass(frozen=True)
class Acknowledgement:
    """An engine's answer at the end of a refit."""

    engine: str
    version: int
    receipts: list[Receipt]


class ChecksumVerifier:
    def __init__(self, inventory: Inventory) -> None:
        self._table, self._held = inventory.table, inventory.held_pieces()
        # Not from the plan's buckets, so that a fault in them shows.
        pieces = {layout: shards.pieces(self._table)[0] for layout, shards in inventory.kept.items()}
        self._expected = {worker.name: pieces[worker.layout] for worker in inventory.destinations}
        self._previous: dict[tuple[str, str], tuple[list[int], list[int]]] = {}  # by engine and block

    def verify(self, version: int, by_rank: Sequence[PieceChecksums], answers: Sequence[Acknowledgement]) -> None:
        sent = self._agreed_checksums(version, by_rank)
        if silent := self._expected.keys() - {receipt.destination for answer in answers for receipt in answer.receipts}:
            raise refit_error(version, f"{min(silent)} gave no receipt.")
        for answer in answers:
            for receipt in answer.receipts:
                self._check_receipt(version, receipt, sent)
            if answer.version != version:
                raise refit_error(version, f"{answer.engine} acknowledged version {answer.version}.")
            self._check_applied(version, answer)

    def _agreed_checksums(self, version: int, by_rank: Sequence[PieceChecksums]) -> Integers:
        """By piece."""
        sent, first_holder = np.zeros((2, self._table.first_piece[-1]), np.int64)
        for rank, (own, held) in reversed(list(enumerate(zip(by_rank, self._held, strict=True)))):
            assert np.array_equal(own.pieces, held)
            sent[held], first_holder[held] = own.sums, rank
        for rank, own in enumerate(by_rank):
            if len(drifted := own.pieces[sent[own.pieces] != own.sums]):
                ranks, name = f"{first_holder[drifted[0]]} and {rank}", self._table.names_of(drifted)[0]
                raise refit_error(version, f"policy ranks {ranks} hold different values of {name}.")
        return sent

    def _check_receipt(self, version: int, receipt: Receipt, sent: Integers) -> None:
        pieces, expected = receipt.received.pieces, self._expected[receipt.destination]
        faults = {}
        if not np.array_equal(np.sort(pieces), expected):
            distinct, counts = np.unique(pieces, return_counts=True)
            faults["never received"] = np.setdiff1d(expected, distinct)
            faults["should not have received"] = np.setdiff1d(distinct, expected)
            faults["received more than one copy of"] = distinct[counts > 1]
        faults["computed another checksum than the sender's for"] = pieces[sent[pieces] != receipt.received.sums]
        for fault, wrong in faults.items():
            if len(wrong):
                raise refit_error(version, f"{receipt.destination} {fault} {first_of(self._table.names_of(wrong))}.")

    def _check_applied(self, version: int, answer: Acknowledgement) -> None:
        """Finds stale weights. No probe could: one update moves log-probabilities less than bfloat16 rounding does.

        An engine's workers are judged together, since one may keep only a part of a tensor that it was given.
        """
        receipts, stale = answer.receipts, []
        everything = [digest for receipt in receipts for digest in receipt.parameters.values()]
        for block in dict.fromkeys(block for receipt in receipts for block in receipt.loaded):
            loaded = [receipt.loaded[block] for receipt in receipts if block in receipt.loaded]
            # Where the engine has no parameter under a block's name, any of them may hold it.
            parameters = [r.parameters[block] for r in receipts if block in r.parameters] or everything
            before = self._previous.get((answer.engine, block))
            if before and before[0] != loaded and before[1] == parameters:
                stale.append(block)
            self._previous[answer.engine, block] = loaded, parameters
        if stale:
            cause = f"{answer.engine} kept its old {first_of(stale)}: it received new ones, and none changed."
            raise refit_error(version, cause)


def refit_error(version: int, cause: str) -> WrongRefit:
    return WrongRefit(
        f"The refit to version {version} failed: {cause}\n  The run stops, as its rollouts would be wrong."
    )
