"""The rows of a user's file.

Text formats are not read through Arrow, whose type inference turns the gold `007` into 7 and a date into a timestamp,
and whose errors have no line number.
"""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError

MAX_FILE_BYTES = 4 << 30
MAX_CELL_CHARACTERS = 16 << 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

Row = dict[str, Any]


def read_rows(path: Path, prompt_column: str) -> Iterator[tuple[str, Row]]:
    """Each row with its place, such as `train.csv:12`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path}: larger than {MAX_FILE_BYTES >> 30} GiB.\n  Keep the rows that the run will reach.")
    try:
        match path.suffix.lower():
            case ".parquet":
                yield from _parquet(path)
            case ".csv" | ".tsv":
                yield from _table(path, prompt_column)
            case ".json" if read_text(path).lstrip().startswith("["):
                for number, row in enumerate(_json(read_text(path), path, 0), start=1):
                    yield _checked(f"{path}, row {number}", row)
            case _:
                with path.open(encoding="utf-8-sig") as file:
                    for number, line in enumerate(file):
                        if line.strip():
                            yield _checked(f"{path}:{number + 1}", _json(line.rstrip(), path, number))
    except (UnicodeDecodeError, OSError) as error:
        raise _unreadable(path, error) from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (UnicodeDecodeError, OSError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path}: cannot be read: {error}.\n  Save it as UTF-8 text.")


def _json(text: str, path: Path, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place, cause = f"{path}:{lines_before + error.lineno}", f"{error.msg} at column {error.colno}"
    except (RecursionError, ValueError):
        place, cause = f"{path}:{lines_before + 1}", "nested too deeply, or a number is too long"
    raise UserError(
        f"{place}: not valid JSON: {cause}.\n  Write one object a line, or one list of them in a .json file."
    )


def _checked(place: str, row: Any) -> tuple[str, Row]:
    if not isinstance(row, dict):
        raise UserError(f'{place}: not an object.\n  A row looks like {{"input": "...", "output": "..."}}.')
    return place, row


def _table(path: Path, prompt_column: str) -> Iterator[tuple[str, Row]]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with path.open(encoding="utf-8-sig", newline="") as file:
        first = next((line for line in file if line.strip(",;\t| \r\n")), "")
        # The separator is the one under which the header names the prompt's column.
        fitting = (s for s in ",;\t|" if prompt_column in map(str.strip, next(csv.reader([first], delimiter=s), [])))
        file.seek(0)
        reader = csv.reader(file, delimiter=next(fitting, ","), strict=True)
        try:
            rows = (cells for cells in reader if any(cell.strip() for cell in cells))
            header = [name.strip() for name in next(rows, [])]
            if repeated := {name for name in header if name and header.count(name) > 1}:
                raise csv.Error(f"two columns are called {min(repeated)}")
            for cells in rows:
                if prompt_column in header and any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                cells += [""] * (len(header) - len(cells))
                yield f"{path}:{reader.line_num}", {k: v for k, v in zip(header, cells, strict=False) if k}
        except csv.Error as error:
            remedy = "Start with one header line, and quote a cell that holds a separator or a quote."
            raise UserError(f"{path}:{reader.line_num}: not a valid table: {error}.\n  {remedy}") from None


def _parquet(path: Path) -> Iterator[tuple[str, Row]]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a valid Parquet file: {error}\n  Write it again.") from None
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
