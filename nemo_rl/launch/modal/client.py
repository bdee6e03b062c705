"""Every call to Modal from the machine that submits."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import modal
from modal import exception

from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.launcher import JobState, record_job
from nemo_rl.launch.modal import functions
from nemo_rl.launch.modal.request import ModalRequest
from nemo_rl.launch.modal.settings import ModalSettings
from nemo_rl.tracking.terminal import printable

_UNANSWERED = (exception.ConnectionError, exception.ServiceError, exception.InternalError)
_REFUSED = (exception.AuthError, exception.PermissionDeniedError, exception.NotFoundError, exception.InvalidError)


@contextlib.contextmanager
def _asking(refusal: type[Exception] = RunError) -> Iterator[None]:
    try:
        yield
    except _REFUSED as error:
        raise refusal(f"Modal refused: {error}") from None
    except exception.Error as error:
        raise RunError(f"Modal failed: {error}") from None


def build_app(request: ModalRequest) -> tuple[modal.App, "modal.Function[..., Any, Any]"]:
    """Contacts nothing."""
    if "dockerfile" in request.image:
        image = modal.Image.from_dockerfile(request.image["dockerfile"], context_dir=Path.cwd())
    else:
        login = request.image.get("registry_secret")
        image = modal.Image.from_registry(request.image["image"], modal.Secret.from_name(login) if login else None)
    snapshot = Path(request.snapshot)
    image = image.add_local_dir(snapshot, request.snapshot, ignore=lambda path: _is_linked(snapshot, path))
    token = modal.Secret.from_dict({"RAY_AUTH_TOKEN": secrets.token_hex(32)})
    app = modal.App(request.app)
    body = vars(functions)[request.function]
    register = app.function(
        image=image,
        volumes={mount: modal.Volume.from_name(name) for mount, name in request.volumes.items()},
        secrets=[*map(modal.Secret.from_name, request.secrets), token],
        **request.options,
    )
    return app, register(modal.clustered(**request.clustered)(body) if request.clustered else body)


def _is_linked(snapshot: Path, path: Path) -> bool:
    """A snapshot links to whatever lies beside a user's function, which may be large or private."""
    return (snapshot / path).resolve() != snapshot.resolve() / (snapshot / path).relative_to(snapshot)


def spawn(request: ModalRequest, folder: Path) -> str:
    """The app is detached, so it outlives this process and ends with its call."""
    with _asking(UserError), modal.enable_output():
        app, function = build_app(request)
        with app.run(detach=True, environment_name=request.environment):
            record_job(folder, job := str(function.spawn(**request.arguments).object_id))
            return job
    raise KeyboardInterrupt  # which `run` swallows


def call(request: ModalRequest) -> int:
    with _asking(UserError), modal.enable_output():
        app, function = build_app(request)
        with app.run(environment_name=request.environment):
            return int(function.remote(**request.arguments))
    raise KeyboardInterrupt  # which `run` swallows


def outcome(job: str) -> JobState | None:
    """None if Modal has forgotten the call. One that has not ended counts as pending."""
    with _asking():
        try:
            status = modal.FunctionCall.from_id(job).get(timeout=0)
        except (exception.OutputExpiredError, exception.NotFoundError):
            return None
        except TimeoutError:
            return JobState("pending", "PENDING")
        except (*_UNANSWERED, *_REFUSED):
            raise
        except Exception as error:  # whatever the function's last try raised
            return JobState("failed", f"FAILED: {error or type(error).__name__}")
    return JobState("failed", f"FAILED with status {status}") if status else JobState("done", "COMPLETED")


def cancel(job: str) -> None:
    with _asking():
        modal.FunctionCall.from_id(job).cancel(terminate_containers=True)


def print_logs(job: str, follow: bool) -> None:
    with _asking():
        logs = modal.FunctionCall.from_id(job).logs
        for entry in itertools.chain(logs.fetch(), logs.stream() if follow else ()):
            print(printable(entry.message), end="", flush=True)


class ModalFiles:
    """The volumes' files, by the paths that they have in a container."""

    def __init__(self, settings: ModalSettings) -> None:
        self._settings = settings

    def names_in(self, path: PurePosixPath) -> list[str]:
        with _asking():
            volume, within = self._find(path)
            try:
                return [PurePosixPath(entry.path).name for entry in volume.listdir(within)]
            except (exception.NotFoundError, FileNotFoundError):
                return []

    def read(self, path: PurePosixPath) -> bytes | None:
        with _asking():
            volume, within = self._find(path)
            try:
                return b"".join(volume.read_file(within))
            except FileNotFoundError:
                return None

    def _find(self, path: PurePosixPath) -> tuple[modal.Volume, str]:
        place = self._settings.on_volume(path)
        assert place
        return modal.Volume.from_name(place[0], environment_name=self._settings.environment).hydrate(), place[1]
