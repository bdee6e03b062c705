"""A data set's rows, kept in a temporary file. Memory stays flat, and a run is safe from edits to its files."""

import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right

from nemo_rl.errors import UserError

MAX_BYTES = 64 << 30


class RowStore[Part]:
    """Pickled batches in a file that has no name, so that it disappears with the process, however that ends."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._first_rows = array("q", [0]), array("q", [0])
        self._last: tuple[int, Part] | None = None  # the part that was read last, and its number

    def __len__(self) -> int:
        return self._first_rows[-1]

    def append(self, part: Part, rows: int) -> None:
        unwritten = memoryview(pickle.dumps(part, pickle.HIGHEST_PROTOCOL))
        self._offsets.append(self._offsets[-1] + len(unwritten))
        self._first_rows.append(self._first_rows[-1] + rows)
        if self._offsets[-1] > MAX_BYTES:
            raise UserError(f"{self._label}: its rows take over {MAX_BYTES >> 30} GiB.\n  Set max_samples.")
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            raise UserError(
                f"{self._label}: its rows cannot be copied to {tempfile.gettempdir()}: {error.strerror}.\n"
                "  Point TMPDIR at a disk with more room, or set max_samples."
            ) from None

    def find(self, row: int) -> tuple[Part, int]:
        """The part that holds the row, and the row's index in it."""
        number, last = bisect_right(self._first_rows, row) - 1, self._last
        if last is None or last[0] != number:
            start, end = self._offsets[number : number + 2]
            self._last = last = number, pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return last[1], row - self._first_rows[number]
