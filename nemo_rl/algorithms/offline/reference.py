"""DPO's reference log-probabilities, with no second copy of the model.

Under a new adapter, the reference model is the policy with the adapter switched off. Otherwise the policy scores every
pair that the run will use before its first update, and the scores are kept beside the checkpoints for a resumed run.
"""

import copy
import logging
import os
import time
from collections.abc import Iterator, Sequence
from itertools import batched, chain
from pathlib import Path

import numpy as np
import xxhash

from nemo_rl.data.offline_stream import Encoded, RowStream
from nemo_rl.errors import RunError
from nemo_rl.models.saved import INDEX
from nemo_rl.policy.group import Policy
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.pairs import paired
from nemo_rl.records.sampling import Sampling

logger = logging.getLogger(__name__)

_RECORD = np.dtype([("pair", "V16"), ("logprobs", "<f4", 2)])  # each response's mean
_PROGRESS_SECONDS = 30


class ReferenceLogprobs:
    def __init__(self, policy: Policy, folder: Path | None) -> None:
        self._policy = policy
        spec = policy.spec
        self._switches_off = bool(spec.model.lora and not (spec.adapter_file or spec.continues_adapter))
        self._known: dict[bytes, list[float]] = {}
        self._file = folder and folder / f"reference_logprobs_{_fingerprint(spec)}.bin"

    async def of(self, rows: Sequence[Encoded]) -> list[float]:
        """The mean log-probability of each pair's chosen response, and then of its rejected one."""
        if self._switches_off:
            return await self._score(rows)
        try:
            return [logprob for row in rows for logprob in self._known[_key(row)]]
        except KeyError:  # a damaged checkpoint has sent the run further back than it had planned
            raise RunError("The reference model has not scored this step's pairs.\n  Run the command again.") from None

    async def precompute(self, stream: RowStream, size: int, steps: int, validation: Sequence[Encoded]) -> None:
        """The policy must still have its starting weights."""
        if self._switches_off:
            return
        self._read()
        logger.info("Scoring the pairs with the reference model, before the policy's weights change...")
        reported = time.monotonic()
        for number, rows in enumerate(chain(_batches(stream, size, steps), batched(validation, size)), start=1):
            if missing := {key: row for row in rows if (key := _key(row)) not in self._known}:
                logprobs = await self._score(list(missing.values()))
                self._keep(dict(zip(missing, map(list, batched(logprobs, 2)), strict=True)))
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("The reference model has scored the pairs of %d of %d steps.", min(number, steps), steps)

    async def _score(self, rows: Sequence[Encoded]) -> list[float]:
        samples = paired([row.samples for row in rows])
        logprobs = await self._policy.forward(samples, Sampling(), reference=self._switches_off)
        return [float(np.float32(of_sample.mean(dtype=np.float64))) for of_sample in logprobs]

    def _read(self) -> None:
        if self._file and self._file.exists():
            os.truncate(self._file, self._file.stat().st_size // _RECORD.itemsize * _RECORD.itemsize)  # after a kill
            records = np.fromfile(self._file, _RECORD)
            self._known = dict(zip(records["pair"].tolist(), records["logprobs"].tolist(), strict=True))

    def _keep(self, scores: dict[bytes, list[float]]) -> None:
        self._known |= scores
        if self._file:
            with self._file.open("ab") as file:
                file.write(np.array(list(scores.items()), _RECORD).tobytes())


def _batches(stream: RowStream, size: int, steps: int) -> Iterator[list[Encoded]]:
    """The coming steps' rows, until a whole epoch has brought no new pair."""
    stream, seen = copy.copy(stream), set[bytes]()
    last_new = stream.position
    for _ in range(steps):
        if not stream.remaining or stream.position - last_new > 2 * len(stream.rows):
            return
        yield (rows := stream.take(size, quietly=True))
        if not seen.issuperset(keys := list(map(_key, rows))):
            seen.update(keys)
            last_new = stream.position


def _key(row: Encoded) -> bytes:
    parts = [part for s in row.samples for part in (s.prompt, s.response, s.loss_mask, s.labels) if part is not None]
    return xxhash.xxh3_128_digest(b"".join(len(part).to_bytes(8) + part.tobytes() for part in parts))


def _fingerprint(spec: PolicySpec) -> str:
    """Changes with the starting weights, so that no run reads another model's scores."""
    paths = sorted({*(spec.files or {}).values(), *filter(None, [spec.adapter_file])})
    files = list(map(_version, paths))
    model = spec.config.model_name, spec.model.hf_config, spec.config.precision, spec.seed
    return xxhash.xxh3_64_hexdigest(repr((model, files)).encode())


def _version(path: Path) -> object:
    if path.name == INDEX:  # it holds a checksum of every block
        return xxhash.xxh3_64_hexdigest(path.read_bytes())
    return path.name, path.stat().st_size, path.stat().st_mtime_ns
