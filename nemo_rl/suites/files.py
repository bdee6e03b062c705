"""Reading the small files of a suite, within a stated size."""

import json
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.files import write_whole

FORMAT_VERSION = 1


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path}: larger than {max_bytes >> 10:,} KiB.\n  Is this the right file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.\n  Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: not UTF-8.\n  Save it as UTF-8.") from None


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 20 else float(digits))
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}:{line}: not valid JSON: {error.msg}.\n  Mend the line, or write it again.") from None
    except RecursionError:
        raise UserError(f"{path}:{first_line}: nested too deeply.\n  Is this the right file?") from None


def write_record(path: Path, fields: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2).encode() + b"\n")


def read_record(path: Path, *names: str) -> dict[str, Any]:
    """The named fields of what `write_record` wrote."""
    record = parse_json(read_text(path, 16 << 20), path)
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path}: has format {version}, and this nemo-rl reads {FORMAT_VERSION}.\n  Upgrade it.")
    if version != FORMAT_VERSION or not record.keys() >= set(names):
        raise UserError(f"{path}: not a file that a suite wrote.\n  Move it away, and run again.")
    return {name: record[name] for name in names}
