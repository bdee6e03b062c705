"""Reading a stored record, with one clear message when it is damaged or too new."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from nemo_rl.errors import UserError


class _Versioned(BaseModel):
    format_version: int


def parse_line[Record: BaseModel](kind: type[Record], line: bytes, where: str, newest: int, remedy: str) -> Record:
    """Parses a JSON record with a `format_version` of up to `newest`. `where` names the file and line."""
    try:
        record = kind.model_validate_json(line)
    except ValidationError as error:
        _refuse_newer(line, where, newest)
        raise UserError(f"{where}: it is damaged.\n  {first_problem(error)}.\n  {remedy}") from None
    if vars(record)["format_version"] > newest:
        _refuse_newer(line, where, newest)
    return record


def read_lines[Record: BaseModel](kind: type[Record], path: Path, newest: int, remedy: str) -> Iterator[Record]:
    """Blank lines are left out, and so is a last line that a crash cut short, or that is still being written."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            line = line.removeprefix(codecs.BOM_UTF8)
            if line.strip() and (line.endswith(b"\n") or _is_whole(line)):
                yield parse_line(kind, line, f"{path}:{number}", newest, remedy)


def _is_whole(line: bytes) -> bool:
    try:
        _Versioned.model_validate_json(line)
    except ValidationError:
        return False
    return True


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    return f"{field}: {problem['msg']}" if field else problem["msg"]


def _refuse_newer(line: bytes, where: str, newest: int) -> None:
    try:
        version = _Versioned.model_validate_json(line).format_version
    except ValidationError:
        return
    if version > newest:
        raise UserError(f"{where}: it has format {version}.\n  This release reads up to {newest}.\n  Upgrade nemo-rl.")
