"""Verifying a refit: every worker received what was sent, and its parameters changed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.errors import RunError, first_of
from nemo_rl.models.table import Weight
from nemo_rl.refit.plan import Destination, Holders, ShardIndex, shards_by_layout
from nemo_rl.refit.receiver import Receipt

Checksums = dict[str, list[int]]  # for each tensor, one checksum a piece


@dataclass(frozen=True)
class Acknowledgement:
    """An engine's answer at the end of a refit."""

    engine: str
    version: int
    receipts: list[Receipt]


class ChecksumVerifier:
    def __init__(self, weights: Sequence[Weight], holders: Holders, destinations: list[Destination]) -> None:
        self._holders = holders
        wanted = shards_by_layout(weights, destinations)  # not from the plan's buckets, so that a fault in them shows
        self._expected = {destination.name: wanted[destination.layout] for destination in destinations}
        self._previous: dict[tuple[str, str], tuple[list[int], list[int]]] = {}  # by engine and block

    def verify(self, version: int, by_rank: Sequence[Checksums], answers: Sequence[Acknowledgement]) -> None:
        sent = self._agreed_checksums(version, by_rank)
        if silent := self._expected.keys() - {receipt.destination for answer in answers for receipt in answer.receipts}:
            raise refit_error(version, f"{min(silent)} gave no receipt.")
        for answer in answers:
            for receipt in answer.receipts:
                self._check_receipt(version, receipt, sent)
            if answer.version != version:
                raise refit_error(version, f"{answer.engine} acknowledged version {answer.version}.")
            self._check_applied(version, answer)

    def _agreed_checksums(self, version: int, by_rank: Sequence[Checksums]) -> Checksums:
        for name, parts in self._holders.items():
            for first, *others in parts:
                if drifted := [rank for rank in others if by_rank[rank][name] != by_rank[first][name]]:
                    cause = f"policy ranks {first} and {drifted[0]} hold different values of {name}."
                    raise refit_error(version, cause)
        return {name: [n for ranks in parts for n in by_rank[ranks[0]][name]] for name, parts in self._holders.items()}

    def _check_receipt(self, version: int, receipt: Receipt, sent: Checksums) -> None:
        counts, expected = Counter(name for name, _ in receipt.received), self._expected[receipt.destination]
        damaged = [n for n, sums in receipt.received if n in expected and sums != _of_shard(sent[n], expected[n])]
        faults = {
            "never received": sorted(expected.keys() - counts.keys()),
            "should not have received": sorted(counts.keys() - expected.keys()),
            "received more than one copy of": [name for name, count in counts.items() if count > 1],
            "computed another checksum than the sender's for": damaged,
        }
        for fault, names in faults.items():
            if names:
                raise refit_error(version, f"{receipt.destination} {fault} {first_of(names)}.")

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


def _of_shard(pieces: list[int], shard: ShardIndex) -> list[int]:
    count = len(pieces) // shard.count
    return pieces[shard.index * count : (shard.index + 1) * count]


def refit_error(version: int, cause: str) -> RunError:
    return RunError(f"The refit to version {version} failed: {cause}\n  The run stops, as its rollouts would be wrong.")
