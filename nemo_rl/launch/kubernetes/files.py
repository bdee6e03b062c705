"""How the pods get a job's files: from a volume, or else in ConfigMaps."""

import io
import os
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from nemo_rl.config.paths import CONFIGS
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.errors import UserError
from nemo_rl.launch.job_paths import JobPath
from nemo_rl.launch.kubernetes.settings import KubernetesSettings
from nemo_rl.launch.site import refuse_secret_in

# A fixed number, so that a dry run can print the Job before there is a snapshot to measure.
SNAPSHOT_PARTS = 4
_CONFIG_MAP_BYTES = 1_000_000  # Kubernetes takes 1 MiB, keys included
_EXAMPLES = [CONFIGS.parent.resolve() / name for name in ("configs", "models", "prompts")]  # a snapshot has these


def require_on_volumes(paths: Sequence[JobPath], settings: KubernetesSettings, here: Path) -> None:
    """For a machine that shares the volumes. A link needs both ends on one."""
    problems = []
    for path in paths:
        named = here / Path(path.name).expanduser()
        ends = () if _is_an_example(path, here) else (os.path.normpath(named), os.path.realpath(named))
        found = (_problem(path, Path(end), settings) for end in ends)
        problems += [problem for problem in found if problem][:1]
    if problems:
        raise RecipeError(problems)


def inputs_to_send(paths: Sequence[JobPath], settings: KubernetesSettings, here: Path) -> dict[Path, Path]:
    """For a machine without the volumes: the small files that only it has, by their paths in a pod."""
    inputs: dict[Path, Path] = {}
    problems = []
    for path in paths:
        inside = Path(os.path.normpath(settings.default_workdir / path.name))
        if path.name.startswith("~"):
            problems.append(Problem(path.key, "A pod has another home.", "Write the path out."))
        elif path.is_written:
            problems += filter(None, [_problem(path, inside, settings)])
        elif not (_is_an_example(path, here) or (Path(path.name).is_absolute() and settings.volume_of(inside))):
            with_it = inputs | {inside: here / path.name}
            if with_it[inside].is_file() and sum(f.stat().st_size for f in with_it.values()) <= _CONFIG_MAP_BYTES:
                refuse_secret_in(with_it[inside])
                inputs = with_it
            else:
                cause = f"Only this machine has {path.name}, and only single files of 1 MB in all are sent with a job."
                remedy = f"Copy it to a volume, and give its path there, which starts with {_places(settings)}."
                problems.append(Problem(path.key, cause, remedy))
    if problems:
        raise RecipeError(problems)
    return inputs


def _is_an_example(path: JobPath, here: Path) -> bool:
    is_named_so = Path(path.name).parts[:1] == ("examples",) and not path.is_written
    return is_named_so and any(map((here / path.name).resolve().is_relative_to, _EXAMPLES))


def _places(settings: KubernetesSettings, written: bool = False) -> str:
    return " or ".join(volume.path for volume in settings.volumes if not (written and volume.read_only))


def _problem(path: JobPath, inside: Path, settings: KubernetesSettings) -> Problem | None:
    volume = settings.volume_of(inside)
    if volume and not (path.is_written and volume.read_only):
        return None
    result = "what the job writes there would vanish with the pod" if path.is_written else "the pods cannot read it"
    cause = f"{volume.path} is read-only." if volume else f"{inside} is on no volume, so {result}."
    remedy = f"Use a path under {_places(settings, path.is_written)}, or add to `volumes` in the site profile."
    return Problem(path.key, cause, remedy)


def snapshot_parts(folder: Path) -> list[bytes]:
    """The folder as a .tar.gz, cut into pieces that each fit a ConfigMap."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for entry in sorted(folder.iterdir()):
            archive.add(entry, entry.name)
    data = packed.getvalue()
    if (size := -(-len(data) // SNAPSHOT_PARTS)) > _CONFIG_MAP_BYTES:
        raise UserError(
            f"The snapshot packs to {len(data) / 1e6:.1f} MB, and {SNAPSHOT_PARTS} MB can be sent with a job.\n"
            "  Move your functions into a folder of their own, or install large packages in the image."
        )
    return [data[number * size : (number + 1) * size] for number in range(SNAPSHOT_PARTS)]


def input_keys(inputs: Mapping[Path, Path]) -> dict[str, Path]:
    """Each input's path in a pod, by its key in the ConfigMap."""
    return {f"input-{number}": inside for number, inside in enumerate(inputs)}
