import logging
import os
import re
import secrets
import shutil
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.distributed.network import NO_ADDRESS_PROBE, NO_REPORTING
from nemo_rl.errors import UserError
from nemo_rl.tracking.terminal import printable

logger = logging.getLogger(__name__)

DEFAULT_PORT = 29400
_SHORTEST_TOKEN = 16


def node(
    rank: Annotated[int, typer.Option(min=0, envvar="NEMO_RL_RANK", help="This node's number. Rank 0 is the head.")],
    nodes: Annotated[int, typer.Option(min=1, help="The number of nodes.")],
    command: Annotated[
        list[str] | None, typer.Argument(help="What rank 0 runs, after --: nemo-rl train ...", show_default=False)
    ] = None,
    head: Annotated[
        str | None, typer.Option(envvar="NEMO_RL_HEAD", help=f"Rank 0's HOST[:PORT]. The port is {DEFAULT_PORT}.")
    ] = None,
    token_file: Annotated[Path | None, typer.Option(help="Holds the token, in place of RAY_AUTH_TOKEN.")] = None,
    name: Annotated[str | None, typer.Option(envvar="NEMO_RL_NODE_NAME", help="This node's name in messages.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="The GPUs to offer. Default: all.")] = None,
    cpus: Annotated[int | None, typer.Option(min=0, envvar="CPUS_PER_WORKER", help="The cores to offer.")] = None,
    start_timeout: Annotated[
        int, typer.Option(min=0, envvar="START_TIMEOUT", help="Seconds to wait for the other nodes.")
    ] = 900,
    time: Annotated[str | None, typer.Option(help="The command's time limit: minutes or H:MM:SS.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="How many attempts may end at the time limit.")] = 1,
    folder: Annotated[Path, typer.Option(help="Gets a log folder for each attempt.")] = Path("logs/nodes"),
    job: Annotated[str, typer.Option(envvar="NEMO_RL_JOB", help="The start of those folders' names.")] = "job",
    slurm_attempt: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run this on every machine of a gang. They form a Ray cluster, and rank 0 runs the command on it."""
    from nemo_rl.launch.exits import PAUSED, STOPPED
    from nemo_rl.launch.node.command import search_path
    from nemo_rl.launch.site import minutes_of

    if rank >= nodes:
        raise UserError(f"--rank={rank}\n  With --nodes={nodes}, the ranks are 0 to {nodes - 1}.")
    if not rank and not command:
        raise UserError("Rank 0 has no command.\n  End the line with: -- nemo-rl train --config my.yaml")
    if command and not rank and not shutil.which(command[0], path=search_path()):
        raise UserError(f"There is no program {command[0]}.\n  Give the command as separate words, after --.")
    if not re.fullmatch(r"[\w.-]+", job):
        raise UserError(f"--job={job}\n  Use letters, digits, dots and dashes.")
    try:
        minutes = minutes_of(time) if time else None
    except ValueError as error:
        raise UserError(f"--time={time}\n  {error}.") from None
    host, port = _address(head, nodes)
    # These must be set before Ray's import. Prestarting would leave an idle worker for each core.
    os.environ.update(NO_REPORTING | NO_ADDRESS_PROBE, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_token(token_file, nodes))
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    from nemo_rl.launch.node.follower import Follower
    from nemo_rl.launch.node.head import Head
    from nemo_rl.launch.node.member import NodeSettings

    name, words = name or f"{socket.gethostname()}-{rank}", tuple(command or ())
    settings = NodeSettings(
        rank, nodes, name, host, port, gpus, cpus, start_timeout, words, folder, job, minutes, runs, slurm_attempt
    )
    end = (Follower if rank else Head)(settings).run()
    if end.status in (PAUSED, STOPPED):
        logger.info("Stopped before the end. When the run starts again, it goes on from its last checkpoint.")
    elif end.is_shown:
        print(f"The command failed, and the nodes exit with status {end.status}.", file=sys.stderr)
    elif str(end):
        print(printable(str(end)), file=sys.stderr)
    raise typer.Exit(end.status)


def _address(head: str | None, nodes: int) -> tuple[str, int]:
    if not head and nodes == 1:
        return "127.0.0.1", DEFAULT_PORT
    found = re.fullmatch(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)(?::(\d{1,5}))?", head or "", re.ASCII)
    if not found or not 0 < (port := int(found[2] or DEFAULT_PORT)) < 1 << 16:
        place = f"--head={head}" if head else "--head is missing."
        raise UserError(f"{place}\n  Give rank 0's host name or IPv4 address, as HOST or HOST:PORT.")
    return found[1], port


def _token(file: Path | None, nodes: int) -> str:
    remedy = "Make one with `openssl rand -hex 32`, and give it to every node in RAY_AUTH_TOKEN or --token-file."
    try:
        token = (file.read_text(errors="replace") if file else os.environ.get("RAY_AUTH_TOKEN", "")).strip()
    except OSError as error:
        raise UserError(f"--token-file cannot be read: {error.strerror}.\n  {remedy}") from None
    if not token and not file:
        if nodes == 1:
            return secrets.token_hex(32)
        raise UserError(f"There is no token, and anyone could run code on a cluster without one.\n  {remedy}")
    if not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},4096}}", token):
        cause = f"The token should be one word of {_SHORTEST_TOKEN} or more ASCII characters."
        raise UserError(f"{file or 'RAY_AUTH_TOKEN'}: {cause}\n  {remedy}")
    return token
