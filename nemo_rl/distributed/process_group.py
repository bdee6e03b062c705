"""The torch process group that the policy's ranks form, and the store where ranks find each other."""

import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    timeout_s: float
    connection: int = 0  # counts reconnections, since the store keeps the keys of earlier ones

    def connect(self) -> dist.Store:
        return dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout_s))

    def serve(self) -> dist.Store:
        """Listens on this address only; torch would take every interface."""
        listener = socket.create_server((self.host, self.port), backlog=4096).detach()
        timeout = timedelta(seconds=self.timeout_s)
        return dist.TCPStore(
            self.host, self.port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener
        )


@dataclass(frozen=True)
class Membership:
    rank: int
    ranks: int
    store: StoreAddress
    on_gpu: bool

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.store.timeout_s)


def join_process_group(member: Membership) -> torch.device:
    """Returns the device that this rank computes on."""
    device = torch.device("cuda", 0) if member.on_gpu else torch.device("cpu")
    if member.on_gpu:
        torch.cuda.set_device(device)
    if dist.is_initialized():  # by an earlier run in this process
        dist.destroy_process_group()
    store = member.store.connect() if member.rank else member.store.serve()
    dist.init_process_group("nccl" if member.on_gpu else "gloo", None, member.timeout, member.ranks, member.rank, store)
    # NCCL makes its communicator in the first call, which every rank must join; a refit's sends would not do.
    dist.all_reduce(torch.zeros(1, device=device))
    return device
