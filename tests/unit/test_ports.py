import socket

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


def test_the_system_never_hands_out_a_held_port(port):
    for _ in range(50_000):  # several times the ports that it draws from
        with hold_port(HOST) as other:
            assert other.getsockname()[1] != port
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
