"""API keys. Only their digests are kept: a digest is the `owner` of sessions, and names a folder of checkpoints."""

import re
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.runtime.http import owner_of

MAX_FILE_BYTES = 1 << 20
_KEY = re.compile(r"tml-[\w.~+/=-]{16,252}", re.ASCII)  # the SDK sends no key without that prefix
_HOW = 'Write one key a line, such as the output of: echo "tml-$(openssl rand -hex 24)"'


def read_keys(path: Path) -> frozenset[str]:
    """The keys' owners. Blank lines and comments are skipped. No message shows a line, which may be nearly a key."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.\n  {_HOW}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: is not UTF-8 text.\n  Save it as UTF-8.") from None
    if len(text) > MAX_FILE_BYTES:
        raise UserError(f"{path}: is larger than {MAX_FILE_BYTES >> 20} MiB.\n  {_HOW}")
    lines = {number: line.partition("#")[0].strip() for number, line in enumerate(text.split("\n"), start=1)}
    if wrong := [number for number, key in lines.items() if key and not _KEY.fullmatch(key)]:
        cause = "a key is tml- and then 16 to 252 letters, digits or characters of _.~+/=-"
        raise UserError(f"{path}:{wrong[0]}: {cause}\n  {_HOW}")
    if not any(lines.values()):
        raise UserError(f"{path}: holds no key, and the server answers nobody without one.\n  {_HOW}")
    return frozenset(map(owner_of, filter(None, lines.values())))
