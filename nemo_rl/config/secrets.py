"""Keeping the values of environment variables out of everything that is stored, printed or sent.

In settings, text from a variable is replaced by its `${oc.env:NAME}`. In any other text, only secrets are replaced:
the values of variables that are named like secrets, or that a recipe passes to third-party code or puts in a URL.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

from nemo_rl.errors import UserError

DIGESTS = "environment_digests"
_SECRET_NAME = re.compile(
    r"(?i)(?!.*_(PATH|FILE|DIR)$).*((TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|API_?KEY)([_\d].*)?"
    r"|(KEY|PASS)\d*|_(PAT|AUTH|JWT|PWD?))"
)
# An option's name says less than a variable's: `answer_key` and `eos_token` are no secrets.
_SECRET_OPTION = re.compile(r"(?i).*(api.?key|password|passwd|secret.?key|client.?secret|(access|auth|api|hf).?token)")
_FOR_OTHER_CODE = re.compile(r"\.(options|env_vars|\w+_kwargs)\.")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_NO_SECRET = re.compile(r"(?i)true|false|null|none|[\d.]{0,5}|[\d.]+e-?\d+")
_EARLIER = " (with an earlier value of the variable)"
# Shorter values would be found in unrelated text. A value that a recipe asked for is more surely in use.
_SHORTEST, _SHORTEST_IN_USE = 8, 4

# What this process's recipes took from the environment.
_references: dict[tuple[str, str], tuple[str, dict[str, str]]] = {}  # by a key's last name and its text
_in_use: dict[str, str] = {}  # secrets, with their variables' names


def is_secret(name: str, value: str) -> bool:
    """Whether a variable's name says that it holds a secret."""
    is_a_path = value.startswith(("/", "~")) and not name.upper().endswith(("KEY", "TOKEN", "SECRET", "PASSWORD"))
    return bool(_SECRET_NAME.fullmatch(name)) and not is_a_path and not _NO_SECRET.fullmatch(value)


def note_reference(key: str, text: str, reference: str, variables: Mapping[str, str], is_name: bool) -> None:
    """Records that `variables` turned `reference` into `text`. `is_name`: the key names a file, a split or such."""
    _references[_last_name(key), text] = reference, dict(variables)
    for name, value in variables.items() if "://" in text or not is_name else ():
        # Messages and scripts have to name folders.
        is_a_path = os.path.exists(value) or value in Path.cwd().parts  # noqa: PTH110  # it never raises
        if len(value) >= _SHORTEST_IN_USE and not is_a_path and not _NO_SECRET.fullmatch(value):
            _in_use[value] = name


def variable_for(key: str, value: object) -> str | None:
    """The variable that should hold `value`, if that is a secret which a free-form key spells out."""
    name = _last_name(key)
    if not isinstance(value, str) or "${" in value or not _FOR_OTHER_CODE.search(key):
        return None
    if ".env_vars." in key:
        return name if is_secret(name, value) else None
    looks_secret = _SECRET_OPTION.fullmatch(name) and len(value) >= _SHORTEST
    return re.sub(r"\W", "_", name).upper() if looks_secret else None


def note_spelled_out(key: str, value: Any) -> None:
    if (name := variable_for(key, value)) and len(value) >= _SHORTEST_IN_USE and concealed(value) == value:
        _in_use[value] = name


def named_secrets() -> Iterator[tuple[str, str]]:
    """The value and the name of each environment variable that looks like a secret."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST and (is_secret(name, value) or _URL_PASSWORD.search(value)):
            yield value, name


def concealed(text: str) -> str:
    return concealer()(text)


def concealer() -> Callable[[str], str]:
    """A function that replaces secrets by references. For many texts, it is faster than `concealed`."""
    return _concealer(dict(named_secrets()) | _in_use)


def _concealer(secrets: dict[str, str]) -> Callable[[str], str]:
    names = {form: name for value, name in secrets.items() for form in _forms(value)}
    patterns = [
        re.escape(form) if len(form) >= _SHORTEST else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(names, key=len, reverse=True)
    ]
    pattern = re.compile("|".join([_REFERENCE.pattern, *patterns]))

    def conceal(text: str) -> str:
        if not any(form in text for form in names):  # far quicker than the pattern
            return text
        return pattern.sub(lambda found: found[0] if found[1] else f"${{oc.env:{names[found[0]]}}}", text)

    return conceal


def _forms(secret: str) -> set[str]:
    """The ways in which an error may quote a secret: stripped, URL-encoded or escaped."""
    password = _URL_PASSWORD.search(secret)
    forms = {secret, secret.strip(), quote(secret, "", errors="replace"), quote_plus(secret, errors="replace")}
    forms |= {repr(secret)[1:-1], json.dumps(secret)[1:-1], *(password.groups() if password else ())}
    return {form for form in forms if len(form) >= _SHORTEST_IN_USE}


def with_references(value: Any, key: str = "") -> Any:
    """Settings, or the value of `key`, as they may be stored or shown."""
    # A choice such as bfloat16 stays readable, though the recipe may hand that word to a reward as well.
    conceal_all, conceal_named = concealer(), _concealer(dict(named_secrets()))

    def stored(key: str, text: str) -> str:
        conceal = conceal_all if _FOR_OTHER_CODE.search(key) else conceal_named
        reference, variables = _references.get((_last_name(key), text), (text, {}))
        return conceal(reference if variables.items() <= os.environ.items() else text)

    return _mapped(stored, value, key)


def with_no_secret(value: Any) -> Any:
    """Conceals secrets in the values of a JSON document, and leaves its keys as they are."""
    conceal = concealer()
    return _mapped(lambda _, text: conceal(text), value, "")


def with_digests(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds a hash of each variable, so that a resume notices if one now names another model or other data."""
    names = sorted(set(_REFERENCE.findall(json.dumps(settings))) & os.environ.keys())
    plain = (name for name in names if not _SECRET_NAME.fullmatch(name))  # a digest would let one be guessed
    digests = {name: _digest(value) for name in plain if concealed(value := os.environ[name]) == value}
    return settings | ({DIGESTS: digests} if digests else {})


def as_if_stored_now(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings, such that they equal `Config.settings()` wherever they mean the same."""
    digests = dict(stored.get(DIGESTS) or {})

    def restored(key: str, text: str) -> str:
        names = [name for name in _REFERENCE.findall(text) if name in digests and name in os.environ]
        if any(_digest(os.environ[name]) != digests[name] for name in names):
            return text + _EARLIER
        return _REFERENCE.sub(lambda found: os.environ[found[1]] if found[1] in names else found[0], text)

    settings = {name: value for name, value in stored.items() if name != DIGESTS}
    return dict(with_references(_mapped(restored, settings, "")))


def revealed(text: str, place: str, otherwise: str) -> str:
    """Fills the variables into a value from `as_if_stored_now`, so that it can be used."""
    for name in _REFERENCE.findall(text):
        if name not in os.environ or text.endswith(_EARLIER):
            cause = f"It came from {name}, which {'has another value now' if name in os.environ else 'is not set'}."
            raise UserError(f"{place}\n  {cause}\n  Export it as it was in the run, or {otherwise}.")
    return _REFERENCE.sub(lambda found: os.environ[found[1]], text)


def _mapped(function: Callable[[str, str], str], value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(function, child, f"{key}.{name}") for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(function, child, key) for child in value]
    return function(key, value) if isinstance(value, str) else value


def _last_name(key: str) -> str:
    """The last name of a dotted key, which stays the same when validation moves a value to another section."""
    return next((name for name in reversed(key.split(".")) if not name.isdigit()), "")


def _digest(value: str) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:12]
