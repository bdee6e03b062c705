"""The meaning of an unquoted value, in a file and on the command line alike, and text that is surely a mistake."""

import os
import re
from collections.abc import Iterator
from typing import Any

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.keys import is_free_form, types_of
from nemo_rl.config.tree import walk

# Not YAML's octal 010 or its 1:30 in base 60, and underscores only between thousands.
_NUMBER = re.compile(r"(?i)[-+]?(((0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)(\.[\d_]*)?|\.\d+)(e[-+]?\d+)?|0x\w+|\.?(inf|nan))")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)", re.ASCII)
_WHOLE_VARIABLE = re.compile(r"(Bearer )?\$[A-Z][A-Z\d_]+(/.*)?", re.DOTALL)
_COMMAND = re.compile(r"env\.[^.]+\.command(\.\d+)?")
_SHELL_SCRIPT = re.compile(r"\b(ba|da|z)?sh( -\w+)* -\w*c ")
_EPISODE_VARIABLE = re.compile(r"(OPENAI|ANTHROPIC)_(BASE_URL|API_BASE|API_KEY|MODEL)|NEMO_RL_(TASK|REWARD)_FILE")


def as_typed(key: str, text: str, parsed: bool | float) -> Any:
    """`parsed` is what YAML or Hydra made of `text`. The schema reads a number that is left as text in base 10."""
    takes_text = str in types_of(key)
    if isinstance(parsed, bool):  # for a path or a name, `false` is more likely meant as "none", and is refused
        return text if takes_text and _is_an_entry(key) else parsed
    return text if takes_text or not _NUMBER.fullmatch(text) else parsed


def text_problems(values: dict[str, Any]) -> Iterator[Problem]:
    """Finds empty text and unexpanded shell variables among resolved values."""
    for key, text in walk(values):
        if not isinstance(text, str) or not (types := types_of(key)):
            continue
        is_prose = ".stop_strings" in key or (key.endswith("chat_template") and not text.endswith(".jinja"))
        is_name = str in types and not is_prose
        if is_name and not text.strip() and not _is_an_entry(key):
            yield Problem(key, "It is empty.", "Give it a value, or remove it. Is a variable unset?")
        elif (is_name or _WHOLE_VARIABLE.fullmatch(text)) and not is_prose and (name := shell_variable_in(text)):
            yield from _unexpanded(values, key, text, name)


def _unexpanded(values: dict[str, Any], key: str, text: str, name: str) -> Iterator[Problem]:
    cause = f"No shell reads a recipe, so ${name} is not replaced."
    if _COMMAND.fullmatch(key):
        command = values["env"][key.split(".")[1]]["command"]
        if _SHELL_SCRIPT.search(command if isinstance(command, str) else " ".join(map(str, command))):
            return
        if _EPISODE_VARIABLE.fullmatch(name):  # oc.env would give the driver's, which leads to a real provider
            yield Problem(key, cause, "Each episode sets it. To use it, write the command as [sh, -c, 'the line'].")
            return
    fix = {key: _VARIABLE.sub(r"${oc.env:\1}", text)}
    yield Problem(key, cause, f"Write ${{oc.env:{name}}}.", fixes=(fix,))


def shell_variable_in(text: str) -> str | None:
    """The name of a `$VARIABLE` in the text, unless a file or folder really has that `$` in its name."""
    for found in _VARIABLE.finditer(text):
        path = text[: found.end()] + re.split("[/:]", text[found.end() :])[0]
        if not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111  # these never raise
            return found[1]
    return None


def _is_an_entry(key: str) -> bool:
    return is_free_form(key) or key.rpartition(".")[2].isdigit()
