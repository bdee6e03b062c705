"""Checking every node before any weight loads, so that a bad one is named in a minute and not after an hour's hang."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from nemo_rl.distributed.device_check import DeviceCheck
from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.distributed.workers import RemoteWorker, start_process
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)

MAX_SECONDS = 300
_CAUSES_SHOWN = 10


@dataclass(frozen=True)
class Preflight:
    paths: Sequence[Path]  # files that every node must be able to read
    folders: Sequence[Path]  # where every node must be able to write
    functions: Sequence[str]
    env_vars: Mapping[str, str]  # the policy's, which may steer NCCL
    log_folder: Path
    timeout: float

    async def run(self, devices: Sequence[Device]) -> None:
        nodes = [list(group) for _, group in groupby(dict.fromkeys(devices), key=lambda device: device.node_id)]
        workers = self._start("preflight", nodes)
        try:
            leaders = {node[0] for node in nodes}
            found = await asyncio.gather(*(self._inspect(workers[device], device in leaders) for device in workers))
            if faults := [(d.node, cause) for d, causes in zip(workers, found, strict=True) for cause in causes]:
                raise self._error(faults, len(nodes))
            failure = await _all_reduce(list(workers.values()), self.timeout)
        finally:
            await _end(workers)
        if failure:
            raise self._error(await self._blame(nodes, failure), len(nodes))
        logger.info("Preflight passed on %d node(s): devices, paths, functions and an all-reduce.", len(nodes))

    def _start(self, title: str, nodes: Sequence[Sequence[Device]]) -> dict[Device, RemoteWorker[DeviceCheck]]:
        timeout = 2 * self.timeout  # so that a check gives up before its call does
        return {
            device: start_process(f"{title} {rank}", [device], len(nodes[0]), self.env_vars, self.log_folder, timeout)
            for rank, device in enumerate(device for node in nodes for device in node)
        }

    async def _inspect(self, worker: RemoteWorker[DeviceCheck], with_files: bool) -> list[str]:
        try:
            await worker.build(DeviceCheck)
            faults: list[str] = await worker.call(DeviceCheck.try_device)
            if with_files:
                faults += await worker.call(DeviceCheck.try_files, self.paths, self.folders, self.functions)
        except RunError as error:
            return [str(error)]
        return faults

    async def _blame(self, nodes: Sequence[Sequence[Device]], failure: str) -> list[tuple[str, str]]:
        """An all-reduce fails for everyone. In a ring of pairs, a bad node fails with both of its neighbours."""

        async def fails(index: int) -> bool:
            workers = self._start(f"preflight pair {index}", [nodes[index - 1], nodes[index]])
            try:
                await asyncio.gather(*(worker.build(DeviceCheck) for worker in workers.values()))
                return await _all_reduce(list(workers.values()), self.timeout) is not None
            except RunError:
                return True
            finally:
                await _end(workers)

        failed = await asyncio.gather(*map(fails, range(len(nodes)))) if len(nodes) > 2 else [True] * len(nodes)
        return [(nodes[index][0].node, f"the all-reduce failed: {failure}") for index in suspects(failed)]

    def _error(self, faults: Sequence[tuple[str, str]], total: int) -> RunError:
        by_cause = defaultdict(list)
        for node, cause in dict.fromkeys(faults):
            by_cause[cause].append(node)
        bad = list(dict.fromkeys(node for node, _ in faults))
        lines = [f"{','.join(names)}: {cause}" for cause, names in list(by_cause.items())[:_CAUSES_SHOWN]]
        if len(bad) < total:
            lines.append(f"Have them repaired, or leave them out: on Slurm, with --sbatch=--exclude={','.join(bad)}")
        lines.append(f"The logs are in {self.log_folder}")
        return RunError("\n  ".join([f"Preflight failed on {len(bad)} of {total} node(s).", *lines]))


def suspects(failed: Sequence[bool]) -> list[int]:
    """`failed[i]` is the pair of nodes i - 1 and i. With no clear culprit, a bad link's ends are suspects, or all."""
    links = [(failed[index], failed[(index + 1) % len(failed)]) for index in range(len(failed))]
    both, either = ([index for index, pair in enumerate(links) if test(pair)] for test in (all, any))
    return both or either or list(range(len(failed)))


async def _all_reduce(workers: Sequence[RemoteWorker[DeviceCheck]], timeout: float) -> str | None:
    """Runs an all-reduce, and returns what went wrong first, if anything."""
    try:
        store = StoreAddress(workers[0].address, await workers[0].free_port(), timeout)
        await asyncio.gather(*(w.call(DeviceCheck.all_reduce, n, len(workers), store) for n, w in enumerate(workers)))
    except RunError as error:
        return str(error).splitlines()[0]
    return None


async def _end(workers: Mapping[Device, RemoteWorker[DeviceCheck]]) -> None:
    await asyncio.gather(*(worker.end() for worker in workers.values()))
