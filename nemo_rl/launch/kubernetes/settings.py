"""The `kubernetes` section of the site profile."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from nemo_rl.config.scalars import shell_variable_in


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"It should be {wanted}")
        return text

    return AfterValidator(checked)


def _absolute(path: str) -> str:
    if name := shell_variable_in(path):
        raise ValueError(f"No shell reads it, so ${name} is not replaced. Write it out")
    if path and (not path.startswith("/") or ":" in path or not os.path.normpath(path).strip("/")):
        raise ValueError("It should be an absolute path below /, with no colon")
    return path and os.path.normpath(path)


_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_NAMED = "the name of a Kubernetes object: small letters, digits and dashes"
Name = Annotated[str, _matching(_NAME, _NAMED)]
OptionalName = Annotated[str, _matching(f"({_NAME})?", _NAMED)]
Size = Annotated[str, _matching(r"(\d+(\.\d+)?([KMGT]i|[kMGT]))?", "a size with its unit, such as 512Gi")]
Folder = Annotated[str, AfterValidator(_absolute)]


class PodVolume(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    path: Annotated[Folder, Field(min_length=1)]
    claim: OptionalName = ""
    host_path: Folder = ""
    nfs: Annotated[str, _matching(r"([^:\s]+:/.*)?", "SERVER:/EXPORT")] = ""
    read_only: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.claim, self.host_path, self.nfs))) != 1:
            raise ValueError("A volume has one source. Give one of claim, host_path and nfs")
        return self


class KubernetesSettings(BaseModel):
    """An empty value is one that is not set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image: Annotated[str, _matching(r"\w[\w.:/@-]*", "an image's name, such as registry.example.com/nemo-rl:1")]
    volumes: tuple[PodVolume, ...]
    context: str = ""
    namespace: OptionalName = ""
    workdir: Folder = ""
    shared: bool = False
    secrets: tuple[Name, ...] = ()
    image_pull_secrets: tuple[Name, ...] = ()
    service_account: OptionalName = ""
    run_as: Annotated[str, _matching(r"(\d{1,9}:\d{1,9})?", "UID:GID, such as 1000:1000")] = ""
    gpu_resource: Annotated[str, Field(min_length=1)] = "nvidia.com/gpu"
    rdma: dict[str, Annotated[int, Field(ge=1)]] = {}
    cpus: Annotated[int, Field(ge=0)] = 0
    memory: Size = ""
    shared_memory: Size = ""
    node_selector: dict[str, str] = {}
    tolerations: tuple[dict[Literal["key", "operator", "value", "effect"], str], ...] = ()
    queue: OptionalName = ""
    priority_class: OptionalName = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    grace_seconds: Annotated[int, Field(ge=1)] = 900
    network_policy: bool = True

    @field_validator("volumes", "secrets", "image_pull_secrets", "tolerations", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] * (value not in ("", "null", "~")) if isinstance(value, str | dict) else value

    @field_validator("volumes")
    @classmethod
    def _can_hold_a_run(cls, volumes: tuple[PodVolume, ...]) -> tuple[PodVolume, ...]:
        if all(volume.read_only for volume in volumes):
            raise ValueError("Logs and checkpoints need a writable volume. Add one, as {claim: NAME, path: /data}")
        if len({volume.path for volume in volumes}) < len(volumes):
            raise ValueError("Two volumes have one path. Give each its own")
        return volumes

    @model_validator(mode="after")
    def _works_on_a_volume(self) -> Self:
        if self.workdir and self.shared:
            raise ValueError("With `shared`, a job runs in the folder from which it is submitted. Remove `workdir`")
        if not (volume := self.volume_of(self.default_workdir)) or volume.read_only:
            raise ValueError(f"The workdir, {self.workdir}, is on no writable volume. Name a folder on one")
        return self

    @property
    def default_workdir(self) -> Path:
        return Path(self.workdir or next(volume.path for volume in self.volumes if not volume.read_only))

    def volume_of(self, path: Path) -> PodVolume | None:
        holders = (volume for volume in self.volumes if path.is_relative_to(volume.path))
        return max(holders, key=lambda volume: len(volume.path), default=None)
