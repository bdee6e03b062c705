import socket
from contextlib import ExitStack

import pytest
import torch.distributed as dist
import zmq

from nemo_rl.distributed.network import hold_port
from nemo_rl.distributed.process_group import StoreAddress

HOST = "127.0.0.1"


@pytest.fixture
def port():
    with hold_port(HOST) as holder:
        yield holder.getsockname()[1]


def port_of(holder):
    return holder.getsockname()[1]


def plain_socket(host):
    plain = socket.socket()
    plain.bind((host, 0))
    return plain


@pytest.mark.parametrize("ask", [hold_port, plain_socket])
def test_the_system_hands_out_released_ports_and_never_a_held_one(ask):
    with ExitStack() as holding:
        holders = [holding.enter_context(hold_port(HOST)) for _ in range(400)]
        held, released = set(map(port_of, holders[::2])), set(map(port_of, holders[1::2]))
        for holder in holders[1::2]:
            holder.close()
        given = set()
        for _ in range(5_000):  # 30 or more of the released ports are expected among them
            with ask(HOST) as other:
                given.add(port_of(other))
    assert len(held) == 200 and given & released and not given & held


def test_a_socket_that_does_not_share_ports_cannot_bind_a_held_one(port):
    with socket.socket() as plain, pytest.raises(OSError, match="in use"):
        plain.bind((HOST, port))


@pytest.mark.parametrize("ours", [True, False])
def test_our_store_and_torchs_listen_on_it(port, ours):
    address = StoreAddress(HOST, port, 10)
    server = address.serve() if ours else dist.TCPStore(HOST, port, is_master=True, wait_for_workers=False)
    address.connect().set("key", "value")
    assert server.get("key") == b"value"


def test_zeromq_listens_on_it_as_vllms_engines_need(port):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as server:
        server.bind(f"tcp://{HOST}:{port}")
        with socket.create_connection((HOST, port), timeout=10) as client:
            assert client.recv(1) == b"\xff"  # its greeting
