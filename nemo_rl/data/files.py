"""The rows of a user's file.

Text formats are not read through Arrow, whose type inference turns the gold `007` into 7 and a date into a timestamp,
and whose errors have no line number.
"""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TextIO

from nemo_rl.data.json_rows import read_json
from nemo_rl.data.rows import Batch
from nemo_rl.data.tables import read_csv
from nemo_rl.data.workbooks import read_workbook
from nemo_rl.errors import UserError

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
SUFFIXES = (*TEXT_SUFFIXES, *(text + end for text in TEXT_SUFFIXES for end in COMPRESSIONS), ".parquet", ".xlsx")


def is_data_file(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_batches(path: Path, label: str, prompt_columns: Sequence[str]) -> Iterator[Batch]:
    """`label` is the file's name in messages. A header, or a list of rows, is known by one of `prompt_columns`."""
    suffix = next(filter(path.name.lower().endswith, SUFFIXES))
    try:
        if suffix == ".parquet":
            from nemo_rl.data.arrow_rows import read_parquet

            yield from read_parquet(path, label)
        elif suffix == ".xlsx":
            yield from read_workbook(path, label, prompt_columns)
        else:
            reader = read_csv if suffix.startswith((".csv", ".tsv")) else read_json
            yield from reader(partial(_open, path), label, prompt_columns)
    except (UnicodeDecodeError, OSError) as error:
        raise _unreadable(label, error) from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (UnicodeDecodeError, OSError) as error:
        raise _unreadable(str(path), error) from None


def _open(path: Path) -> TextIO:
    import pyarrow

    return io.TextIOWrapper(pyarrow.input_stream(path, COMPRESSIONS.get(path.suffix.lower())), "utf-8-sig")


def _unreadable(label: str, error: Exception) -> UserError:
    if isinstance(error, UnicodeDecodeError):
        near = error.object[max(0, error.start - 20) : error.end + 20]
        return UserError(f"{label}: cannot be read: it is not UTF-8 at {near!r}.\n  Save it as UTF-8 text.")
    return UserError(f"{label}: cannot be read: {error}.\n  Check that it is whole, and that you may read it.")
