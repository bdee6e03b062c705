"""The server's socket. It is bound before the model loads, so that a port in use costs no time."""

import ipaddress
import logging
import socket

from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


def listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        remedy = "Choose a free --port, and a --host that is this machine's."
        raise UserError(f"The server cannot listen on {host}, port {port}: {error}.\n  {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for sockets that it made
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(
            "Other machines can reach this server, and keys travel in plain HTTP. Put a TLS proxy before it."
        )
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
