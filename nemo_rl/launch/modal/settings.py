"""The `modal` section of the site profile."""

import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveInt, field_validator, model_validator

from nemo_rl.planning.hardware import GIB, GPUS

# Modal's types, with the GiB that a program can use. Only the memory and the architecture of these are checked.
_OTHER_GPUS = {"T4": 15, "L4": 22, "A10": 22, "A10G": 22, "L40S": 44, "A100": 39, "A100-40GB": 39, "A100-80GB": 79}
_OTHER_GPUS |= {"RTX-PRO-6000": 95, "B300": 268}
MODAL_GPUS = {name: replace(GPUS["A100"], name=name, memory=size * GIB) for name, size in _OTHER_GPUS.items()}
MODAL_GPUS |= {name: GPUS[name.rstrip("!+")] for name in ("H100", "H100!", "H200", "B200", "B200+")}


def _is_a_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise ValueError(
            "It should be the name of an object in Modal, of letters, digits, dots, dashes and underscores"
        )
    return name


def _is_a_folder(path: str) -> str:
    if not path.startswith("/") or not path.strip("/") or ".." in PurePosixPath(path).parts or "$" in path:
        raise ValueError("It should be an absolute path other than /, without .. or variables")
    return str(PurePosixPath(path))


ModalName = Annotated[str, AfterValidator(_is_a_name)]
ModalFolder = Annotated[str, AfterValidator(_is_a_folder)]


class ModalSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    image: str | None = None
    registry_secret: ModalName | None = None
    dockerfile: str | None = None
    volumes: dict[ModalFolder, ModalName]  # by their mount points; the first is the working folder
    secrets: tuple[ModalName, ...] = ()
    gpu: str | None = None
    rdma: bool = True
    cpus: PositiveInt | None = None
    memory_gib: PositiveInt | None = None
    disk_gib: PositiveInt | None = None
    environment: ModalName | None = None
    cloud: str | None = None
    region: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_empty_values(cls, values: Any) -> Any:
        """As elsewhere in the profile, an empty value is one that is not set."""
        if not isinstance(values, dict):
            return values
        return {
            key: text for key, text in values.items() if text not in ("", "null", "~") or key not in cls.model_fields
        }

    @field_validator("secrets", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("volumes")
    @classmethod
    def _are_apart(cls, volumes: dict[str, str]) -> dict[str, str]:
        if not volumes:
            raise ValueError("A run needs a volume for its logs. Add one, as in {/runs: my-runs}")
        mounts = list(map(PurePosixPath, volumes))
        if len(set(volumes.values())) < len(volumes) or any(one in other.parents for one in mounts for other in mounts):
            raise ValueError("Mount each volume once, and none inside another")
        return volumes

    @field_validator("gpu")
    @classmethod
    def _is_a_type(cls, gpu: str | None) -> str | None:
        if gpu and ":" in gpu:
            raise ValueError("Give only the type, such as H200. The recipe's cluster.gpus_per_node is the number")
        if gpu and gpu.upper() not in MODAL_GPUS:
            raise ValueError(f"{gpu} is not a known type. Use one of {', '.join(MODAL_GPUS)}")
        return gpu

    @model_validator(mode="after")
    def _has_one_image(self) -> Self:
        if bool(self.image) == bool(self.dockerfile):
            raise ValueError("Give either `image`, which is a name in a registry, or `dockerfile`")
        if self.dockerfile and self.registry_secret:
            raise ValueError("`registry_secret` is only for an `image`. Leave it out")
        return self

    @property
    def workdir(self) -> PurePosixPath:
        return PurePosixPath(next(iter(self.volumes)))

    def on_volume(self, path: PurePosixPath) -> tuple[str, str] | None:
        """The volume that holds a container's path, and the path within it."""
        mounts = (mount for mount in self.volumes if path.is_relative_to(mount))
        return next(((self.volumes[mount], str("/" / path.relative_to(mount))) for mount in mounts), None)
