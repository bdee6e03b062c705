"""Deciding whether a refit counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.errors import RunError
from nemo_rl.models.lora import is_factor
from nemo_rl.models.table import Weight
from nemo_rl.refit.receiver import Receipt
from nemo_rl.refit.routes import Destination, Holders


@dataclass(frozen=True)
class Acknowledgement:
    """An engine's answer at the end of a refit."""

    engine: str
    version: int
    receipts: list[Receipt]


class Ledger:
    def __init__(self, weights: Sequence[Weight], holders: Holders, destinations: Sequence[Destination]) -> None:
        self._holders = holders
        # From the table and not from the routes, so that a fault in routing shows too.
        wanted = {d.experts: {weight.name for weight in weights if d.wants(weight)} for d in destinations}
        self._expected = {destination.name: wanted[destination.experts] for destination in destinations}
        self._previous: dict[tuple[str, str], tuple[int, list[int]]] = {}

    def verify(self, version: int, by_rank: Sequence[dict[str, int]], answers: Sequence[Acknowledgement]) -> None:
        sent = self._agreed(version, by_rank)
        if silent := self._expected.keys() - {receipt.destination for answer in answers for receipt in answer.receipts}:
            raise refit_error(version, f"{min(silent)} gave no receipt.")
        for answer in answers:
            for receipt in answer.receipts:
                self._check_receipt(version, receipt, sent)
            if answer.version != version:
                raise refit_error(version, f"{answer.engine} acknowledged version {answer.version}.")
            self._check_applied(version, answer)

    def _agreed(self, version: int, by_rank: Sequence[dict[str, int]]) -> dict[str, list[int]]:
        for name, parts in self._holders.items():
            for first, *others in parts:
                if drifted := [rank for rank in others if by_rank[rank][name] != by_rank[first][name]]:
                    raise refit_error(
                        version, f"policy ranks {first} and {drifted[0]} hold different values of {name}."
                    )
        return {name: [by_rank[ranks[0]][name] for ranks in parts] for name, parts in self._holders.items()}

    def _check_receipt(self, version: int, receipt: Receipt, sent: dict[str, list[int]]) -> None:
        counts, expected = Counter(name for name, _ in receipt.seen), self._expected[receipt.destination]
        faults = {
            "never received": sorted(expected - counts.keys()),
            "should not have received": sorted(counts.keys() - expected),
            "received more than one copy of": [name for name, count in counts.items() if count > 1],
            "computed another checksum than the sender's for": [n for n, sums in receipt.seen if sums != sent.get(n)],
        }
        for fault, names in faults.items():
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise refit_error(version, f"{receipt.destination} {fault} {names[0]}{more}.")

    def _check_applied(self, version: int, answer: Acknowledgement) -> None:
        """One update moves log-probabilities less than bfloat16 blurs them, so no probe could tell this."""
        seen = [entry for receipt in answer.receipts for entry in receipt.seen]
        for part, digests in (
            ("weights", [receipt.digest for receipt in answer.receipts]),
            ("adapter tensors", [receipt.adapter_digest for receipt in answer.receipts]),
        ):
            received = hash(tuple(tuple(sums) for name, sums in seen if is_factor(name) == (part != "weights")))
            before = self._previous.get((answer.engine, part))
            if before and before[0] != received and before[1] == digests:
                cause = f"{answer.engine} kept its old {part}: it received new ones, and none changed."
                raise refit_error(version, cause)
            self._previous[answer.engine, part] = received, digests


def refit_error(version: int, cause: str) -> RunError:
    return RunError(f"The refit to version {version} failed: {cause}\n  The run stops, as its rollouts would be wrong.")
