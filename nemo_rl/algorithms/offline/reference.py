"""DPO's reference log-probabilities, with no second copy of the model.

Under a new adapter, the reference model is the policy with the adapter switched off. Otherwise the policy scores every
pair that the run will use before its first update, and the scores are kept beside the checkpoints for a resumed run.
"""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from nemo_rl.data.conversations import OfflineRow, Pair
from nemo_rl.data.offline_inputs import OfflineInputs
from nemo_rl.data.offline_stream import Encoded
from nemo_rl.errors import RunError
from nemo_rl.models.saved import INDEX
from nemo_rl.policy.group import Policy
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.pairs import paired
from nemo_rl.records.sampling import Sampling

logger = logging.getLogger(__name__)

_SCORES = np.dtype([("key", "V16"), ("value", "<f4", 2)])  # each response's mean, by the pair's tokens
_KEYS = np.dtype([("key", "V16"), ("value", "V16")])  # the digest of a pair's tokens, by that of its text
_PROGRESS_SECONDS = 30


class _Drawn(NamedTuple):
    """A pair as the stream gives it. One that an earlier launch has scored is not tokenised."""

    digest: bytes  # of its text
    encoded: Encoded | None

    @property
    def length(self) -> int:
        return self.encoded.length if self.encoded else 0


class ReferenceLogprobs:
    def __init__(self, policy: Policy, folder: Path | None) -> None:
        self._policy = policy
        spec = policy.spec
        self._switches_off = bool(spec.model.lora and not (spec.adapter_file or spec.continues_adapter))
        name = f"{_fingerprint(spec)}.bin"
        self._scores = _Table[Sequence[float]](folder and folder / f"reference_logprobs_{name}", _SCORES)
        # This only saves tokenising. A step looks its scores up by its tokens, so it never gets another pair's.
        self._keys = _Table[bytes](folder and folder / f"reference_pairs_{name}", _KEYS)

    async def of(self, rows: Sequence[Encoded]) -> list[float]:
        """The mean log-probability of each pair's chosen response, and then of its rejected one."""
        if self._switches_off:
            return await self._score(rows)
        try:
            return [logprob for row in rows for logprob in self._scores.values[_key(row)]]
        except KeyError:  # a damaged checkpoint has sent the run further back, or the tokenizer's files have changed
            self._keys.delete()
            raise RunError("The reference model has not scored this step's pairs.\n  Run the command again.") from None

    async def precompute(self, inputs: OfflineInputs, size: int, steps: int) -> None:
        """The policy must still have its starting weights."""
        if self._switches_off:
            return
        self._scores.read()
        self._keys.read()
        reported = time.monotonic()
        for number, drawn in enumerate(self._coming_steps(inputs, size, steps), start=1):
            new = {own.digest: own.encoded for own in drawn if own.encoded}
            await self._score_missing(new.values())
            self._keys.add({digest: _key(row) for digest, row in new.items()})
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("The reference model has scored the pairs of %d of %d steps.", number, steps)
        for rows in batched(inputs.validation, size):
            await self._score_missing(rows)

    def _coming_steps(self, inputs: OfflineInputs, size: int, steps: int) -> Iterator[list[_Drawn]]:
        """Each step's pairs, until a whole epoch has brought no new one."""
        encoding = inputs.encoding
        seed = xxhash.xxh3_64_intdigest(encoding.settings.encode())

        def draw(row: OfflineRow, _: int) -> _Drawn:
            digest = _digest(row, seed)
            is_scored = self._keys.values.get(digest) in self._scores.values
            return _Drawn(digest, None if is_scored else Encoded(row, encoding.encoder.encode(row)))

        stream, seen = inputs.stream.fork(draw), set[bytes]()
        last_new = stream.position
        for _ in range(steps):
            if not stream.remaining or stream.position - last_new > 2 * len(stream.rows):
                return
            yield (drawn := stream.take(size, quietly=True))
            if not seen.issuperset(digests := [own.digest for own in drawn]):
                seen.update(digests)
                last_new = stream.position

    async def _score_missing(self, rows: Iterable[Encoded]) -> None:
        if missing := {key: row for row in rows if (key := _key(row)) not in self._scores.values}:
            if not self._scores.values:
                logger.info("Scoring the pairs with the reference model, before the policy's weights change...")
            logprobs = await self._score(list(missing.values()))
            self._scores.add(dict(zip(missing, batched(logprobs, 2), strict=True)))

    async def _score(self, rows: Sequence[Encoded]) -> list[float]:
        samples = paired([row.samples for row in rows])
        logprobs = await self._policy.forward(samples, Sampling(), reference=self._switches_off)
        return [float(np.float32(of_sample.mean(dtype=np.float64))) for of_sample in logprobs]


class _Table[Value]:
    """A mapping whose new entries are appended to a file, if it has one."""

    def __init__(self, file: Path | None, record: np.dtype[np.void]) -> None:
        self._file, self._record = file, record
        self.values: dict[bytes, Value] = {}

    def read(self) -> None:
        if self._file and self._file.exists():
            size = self._record.itemsize
            os.truncate(self._file, self._file.stat().st_size // size * size)  # after a kill
            records = np.fromfile(self._file, self._record)
            self.values = dict(zip(records["key"].tolist(), records["value"].tolist(), strict=True))

    def add(self, entries: dict[bytes, Value]) -> None:
        self.values |= entries
        if self._file and entries:
            with self._file.open("ab") as file:
                file.write(np.array(list(entries.items()), self._record).tobytes())

    def delete(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


def _digest(row: OfflineRow, seed: int) -> bytes:
    assert isinstance(row, Pair)
    sides = [(own.messages, own.trained, own.tools, own.is_plain_text) for own in (row.chosen, row.rejected)]
    return xxhash.xxh3_128_digest(repr(sides).encode(), seed)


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
