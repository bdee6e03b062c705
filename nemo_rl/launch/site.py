"""The site profile: what a cluster needs on every submission, typed once."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from nemo_rl.config.scalars import shell_variable_in
from nemo_rl.config.secrets import is_secret, named_secrets, variable_for
from nemo_rl.errors import UserError, closest, did_you_mean
from nemo_rl.launch.kubernetes.settings import KubernetesSettings
from nemo_rl.launch.modal.settings import ModalSettings

DEFAULT_PATH = "~/.config/nemo-rl/site.yaml"
MAX_BYTES = 64 << 10
# A launcher's section of the profile chooses it. Slurm's keys are at the top, and it is chosen by default.
LAUNCHERS = {
    "slurm": "nemo_rl.launch.slurm:SlurmLauncher",
    "kubernetes": "nemo_rl.launch.kubernetes.launcher:KubernetesLauncher",
    "modal": "nemo_rl.launch.modal.launcher:ModalLauncher",
}
_SLURM_KEYS = ("account", "partition", "container", "mounts", "sbatch", "gres")
_MAPPING = "a mapping, as in {name: value}"
_SHAPES = {"tuple_type": "a list, as in [a, b]", "dict_type": _MAPPING, "model_type": _MAPPING}
_UNSET = ("", "null", "~")
# nemo-rl sets these itself, and its costs and chains of jobs rely on them.
_RESERVED_OPTIONS = re.compile(r"--(nodes|time|job-name|dependency|chdir|export|array|wrap|wait)(=|$)|-[NtJdDaW]")
_SECRETS = "Export it in your shell for Slurm, or put it in one of the secrets that your launcher's section names"
_RESERVED_VARIABLES = {
    "COMMAND",
    "CONTAINER",
    "MOUNTS",
    "SETUP_COMMAND",
    "NEMO_RL_PYTHON",
    "GPUS_PER_NODE",
    "MAX_REQUEUES",
    "BASE_LOG_DIR",
    "DEDICATED_RAY_HEAD",
    "NEMO_RL_RANK",
    "NEMO_RL_HEAD",
    "NEMO_RL_JOB",
    "NEMO_RL_JOB_DIR",
}


def minutes_of(time: str) -> int:
    """Reads a time limit in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time, re.ASCII)
    parts = [int(part) for part in found[2].split(":")] if found else []
    units = (3600, 60, 1) if found and (found[1] or len(parts) == 3) else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    if not found or not (seconds := seconds + 86_400 * int(found[1] or 0)):
        raise ValueError("It should be a time above 0: minutes, H:MM:SS or D-H:MM:SS")
    return -(-seconds // 60)


class Site(BaseModel):
    """An empty value is one that is not set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = 1
    account: str = ""
    partition: str = ""
    time: str = ""
    container: str = ""
    mounts: tuple[str, ...] = ()
    sbatch: tuple[str, ...] = ()
    gres: bool = True
    python: str = ""
    setup_command: str = ""
    env: dict[str, str] = {}
    snapshots: str = "code_snapshots"
    kubernetes: KubernetesSettings | None = None
    modal: ModalSettings | None = None

    @property
    def launcher(self) -> str:
        return next((name for name in LAUNCHERS if dict(self).get(name)), "slurm")

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != 1:
            raise ValueError("This release reads version 1. Upgrade nemo-rl")
        return version

    @field_validator("time")
    @classmethod
    def _is_a_time(cls, time: str) -> str:
        if time:
            minutes_of(time)
        return time

    @field_validator("mounts", "sbatch", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] * bool(value) if isinstance(value, str) else value

    @field_validator("container", "mounts", "python", "snapshots", "env")
    @classmethod
    def _needs_no_shell(cls, value: Any) -> Any:
        for text in value.values() if isinstance(value, dict) else [value] if isinstance(value, str) else value:
            if name := shell_variable_in(text):
                raise ValueError(f"No shell reads it, so ${name} is not replaced. Write it out, or use setup_command")
        return value

    @field_validator("container", "python")
    @classmethod
    def _from_home(cls, path: str) -> str:
        return os.path.expanduser(path)  # noqa: PTH111  # it may be an image's URL

    @field_validator("sbatch")
    @classmethod
    def _are_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            if not re.fullmatch(r"--[\w-]+(=.*)?|-\w\S*", option, re.DOTALL):
                raise ValueError(f"{option} is not one option. Write each as --name=value")
            if _RESERVED_OPTIONS.match(option):
                raise ValueError(f"{option} would undo what nemo-rl sets. Use the recipe, --time, --name or --runs")
        return options

    @field_validator("env")
    @classmethod
    def _are_plain_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"{name} is not a variable's name. Use letters, digits and _")
            if name in _RESERVED_VARIABLES:
                raise ValueError(f"nemo-rl sets {name}. Use the recipe, or the profile's own key for it")
            if is_secret(name, value):
                raise ValueError(f"{name} would be written to the job's script. {_SECRETS}")
        return env


def load_site(path: Path | None = None, **options: Any) -> Site:
    """The profile, overridden by the command line's `options` that are not None. Lists are joined."""
    file = path or Path(DEFAULT_PATH).expanduser()
    values, places = _read(file) if path or file.exists() else ({}, {})
    profile = _validated(values, places)
    given = {key: value for key, value in options.items() if value is not None}
    flags = {key: f"--{key}" for key in given}
    typed = _validated(given, flags)
    for key in (*values, *given):
        if key != profile.launcher and (key in LAUNCHERS or (key in _SLURM_KEYS and profile.launcher != "slurm")):
            cause = f"The section `{profile.launcher}` of {file} chooses that launcher, which would ignore this."
            raise UserError(f"{(places | flags)[key]}\n  {cause}\n  Leave it out, or keep a profile for each cluster.")
    lists = {key: getattr(profile, key) + getattr(typed, key) for key in ("mounts", "sbatch")}
    site = profile.model_copy(update={key: getattr(typed, key) for key in given} | lists)
    if site.mounts and not site.container:
        raise UserError("There are mounts but no container.\n  Give --container, or leave the mounts out.")
    return site


def _read(file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The values and their places. Values stay text: YAML would read 4:00:00 as 14400, and the account 0123 as 83."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"{file}: larger than {MAX_BYTES >> 10} KiB.\n  Is this really a site profile?")
        loader = yaml.BaseLoader(file.read_bytes())
        root = loader.get_single_node()
        values = loader.construct_document(root) if root else {}
    except OSError as error:
        remedy = f"Give --site the path of a site profile, or leave it out to use {DEFAULT_PATH}."
        raise UserError(f"{file}: cannot be read: {error.strerror}.\n  {remedy}") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        remedy = "A site profile is a YAML file in UTF-8, with plain spaces and no tabs or no-break spaces."
        raise UserError(f"{file}: cannot be read: {cause}\n  {remedy}") from None
    if not isinstance(values, dict):
        raise UserError(f"{file}: holds no keys.\n  A site profile is a YAML mapping, such as `account: my-team`.")
    places: dict[str, str] = {}
    for key, line in _keys(root) if root else ():
        place = f"{file}:{line}: {key}"
        if key in places:
            raise UserError(f"{place}\n  It is already set above. Merge the two.")
        places[key] = place
    # An empty section still chooses its launcher, which then says what it lacks.
    values |= {key: {} for key in LAUNCHERS if key in values and values[key] in _UNSET}
    return {key: value for key, value in values.items() if value not in _UNSET or key not in Site.model_fields}, places


def _keys(node: yaml.Node, prefix: str = "", depth: int = 4) -> Iterator[tuple[str, int]]:
    """Each dotted key, with its line. The depth is limited, since aliases can make a small file vast."""
    if not depth or isinstance(node, yaml.ScalarNode):
        return
    if isinstance(node, yaml.MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    else:
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for name, start, child in children:
        yield f"{prefix}{name}", start.start_mark.line + 1
        yield from _keys(child, f"{prefix}{name}.", depth - 1)


def _validated(values: dict[str, Any], places: dict[str, str]) -> Site:
    try:
        return Site(**values)
    except ValidationError as error:
        messages = []
        for problem in error.errors(include_input=False):
            path, cause = list(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ") + "."
            if problem["type"] == "extra_forbidden":
                cause = f"This is an unknown key. {_remedy_for_unknown(path, values)}"
            elif problem["type"] in _SHAPES:
                cause = f"It should be {_SHAPES[problem['type']]}."
            elif problem["type"] == "missing":
                cause = f"It lacks the key `{path[-1]}`."
            keys = (".".join(path[:length]) for length in range(len(path), 0, -1))
            messages.append(f"{next(places[key] for key in keys if key in places)}\n  {cause}")
        raise UserError("\n".join(messages)) from None


def _remedy_for_unknown(path: Sequence[str], values: dict[str, Any]) -> str:
    *section, key = path
    homes = [name for name in LAUNCHERS if name in Site.model_fields and key in _keys_at([name])]
    if homes and not section:
        names = " or ".join(f"`{name}`" for name in [name for name in homes if name in values] or homes)
        return f"Indent it under {names}."
    if len(section) == 1 and key in Site.model_fields and key not in _SLURM_KEYS:
        return "It belongs at the top level, without indentation."
    known = _keys_at(section)
    return did_you_mean(closest(key, known), f"The keys are {', '.join(known)}.")


def _keys_at(path: Sequence[str]) -> list[str]:
    """The keys of the section at `path`."""

    def models(annotation: Any) -> list[type[BaseModel]]:
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return [annotation] if is_model else [model for inner in get_args(annotation) for model in models(inner)]

    fields = Site.model_fields
    for name in path:
        if name in fields:  # otherwise it is a position in a list, or a name of the user's
            fields = models(fields[name].annotation)[0].model_fields
    return [field.alias or name for name, field in fields.items()]


def refuse_secret_in(file: Path) -> None:
    """Refuses a secret in a file of the user's that a job would get a copy of."""
    content = file.read_bytes()
    for secret, name in named_secrets():
        if (start := content.find(os.fsencode(secret))) >= 0:
            line = content.count(b"\n", 0, start) + 1
            raise UserError(
                f"{file}:{line}\n  It holds the value of {name}, and this file would be copied for the job.\n"
                "  Take the value out and read the variable instead, or move the file to another folder."
            )


def refuse_secret(place: str, text: object, key: str = "") -> None:
    """Refuses a secret in text that will be written to a snapshot. `key` is the text's key in the recipe."""
    if not isinstance(text, str):
        return
    for secret, name in named_secrets():
        if secret in text:
            raise UserError(
                f"{place}\n  It holds the value of {name}, which would be written to the snapshot.\n"
                f"  In a recipe, write ${{oc.env:{name}}}. {_SECRETS}."
            )
    if variable := variable_for(key, text):
        remedy = f"Export {variable}, and write ${{oc.env:{variable}}}. Only a Slurm job gets this shell's variables."
        raise UserError(f"{place}\n  It would be written to the snapshot.\n  {remedy}")
