"""A suite: a file that lists scripts, and may have a budget."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from nemo_rl.errors import UserError, closest, did_you_mean
from nemo_rl.suites.files import read_text
from nemo_rl.suites.scripts import MAX_BYTES, Script, read_script

FOLDER = Path("tests/test_suites")


@dataclass(frozen=True)
class Suite:
    path: Path
    scripts: list[Script]
    budget: float | None  # in GPU-hours

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def gpu_hours(self) -> float:
        return sum(script.gpu_hours for script in self.scripts)

    def only(self, patterns: list[str]) -> "Suite":
        for pattern in patterns:
            if not any(fnmatchcase(script.name, pattern) for script in self.scripts):
                remedy = f"`nemo-rl suite list {self.path}` shows the names. Use * for any text."
                raise UserError(f"--only {pattern}: no script of {self.name} has such a name.\n  {remedy}")
        chosen = [script for script in self.scripts if any(fnmatchcase(script.name, p) for p in patterns)]
        return replace(self, scripts=chosen) if patterns else self

    def require_within_budget(self) -> None:
        if self.budget is not None and round(self.gpu_hours, 6) > self.budget:
            largest = max(self.scripts, key=lambda script: script.gpu_hours)
            raise UserError(
                f"{self.path}: costs {self.gpu_hours:,.1f} GPU-hours, and its budget is {self.budget:,g}.\n"
                f"  Move a script to another list ({largest.name} costs {largest.gpu_hours:,.1f}), or raise the budget."
            )


def find_checkout(start: Path) -> Path:
    for folder in (start.resolve(), *start.resolve().parents):
        if (folder / FOLDER).is_dir():
            return folder
    raise UserError(f"{start.resolve()}: not in a checkout that has {FOLDER}.\n  Suites run from a clone of nemo_rl.")


def list_files(root: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted((root / FOLDER).glob("*.txt"))}


def read_suite(root: Path, name: str) -> Suite:
    """`name` is that of a list in the checkout `root`, or the path of any list."""
    known = list_files(root)
    path = known.get(name, Path(name))
    if not path.exists():
        raise UserError(f"{name}: no such suite.\n  Give a list's path, or one of: {', '.join(known)}.")
    scripts: list[Script] = []
    lines: dict[str, int] = {}
    budget = None
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), start=1):
        place = f"{path}:{number}"
        if found := re.fullmatch(r"\s*#\s*budget\s*:(.*)", line, re.IGNORECASE):
            budget = _budget(found[1], place, budget)
        elif entry := re.split(r"(?:^|\s)#", line)[0].strip():
            script = read_script(_find_script(root, entry, place))
            if lines.setdefault(script.name, number) != number:
                raise UserError(f"{place}: {script.name} is already on line {lines[script.name]}.\n  Remove one.")
            scripts.append(script)
    return Suite(path, scripts, budget)


def _budget(text: str, place: str, earlier: float | None) -> float:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)(\s*GPU.hours)?", text.strip(), re.IGNORECASE)
    if not found or earlier is not None:
        raise UserError(
            f"{place}: not a budget, or a second one.\n  Write one line such as `# budget: 4000 GPU-hours`."
        )
    return float(found[1])


def _find_script(root: Path, entry: str, place: str) -> Path:
    if entry.isprintable() and len(entry) < 256 and (root / entry).is_file():
        return root / entry
    known = [str(path.relative_to(root)) for path in (root / FOLDER).rglob("*.sh")]
    remedy = did_you_mean(closest(entry[:256], known), "Give one path a line, from the root of the checkout.")
    raise UserError(f"{place}: {entry[:256]}: no such script.\n  {remedy}")
