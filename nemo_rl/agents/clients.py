"""The SDKs' HTTP clients in a worker, where many episodes share a module, its clients and `os.environ`."""

import ssl
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nemo_rl.agents.endpoint.server import Endpoint
from nemo_rl.agents.variables import NO_KEY

_KEY_HEADERS = {"authorization": "Bearer {}", "x-api-key": "{}"}


@dataclass
class Caller:
    """The episode in which a request is made."""

    endpoint: Endpoint
    used_another_key: bool = False

    def sign(self, headers: Any) -> None:
        """Another episode's key is taken out, or that episode would be trained on this one's call."""
        given = {name: form for name, form in _KEY_HEADERS.items() if name in headers}
        keys = {headers[name].rpartition(" ")[2] for name in given}
        is_ours = self.endpoint.api_key in keys or keys == {NO_KEY}
        self.used_another_key |= bool(keys) and not is_ours
        for name, form in given.items():
            headers[name] = form.format(self.endpoint.api_key if is_ours else NO_KEY)


current_caller = ContextVar[Caller | None]("caller", default=None)


def share_clients(base_url: str) -> None:
    """From now on, episodes can share a client of the endpoint, and a thread pool's tasks stay in their episode."""
    import httpx  # a command's worker needs neither
    import httpx2

    for library in (httpx, httpx2):
        _patch_transports(library, base_url)
    submit = ThreadPoolExecutor.submit

    def submit_in_context(pool: Any, function: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
        return submit(pool, copy_context().run, function, *arguments, **options)

    ThreadPoolExecutor.submit = submit_in_context  # type: ignore[method-assign]


def _patch_transports(library: ModuleType, base_url: str) -> None:
    address = library.URL(base_url).netloc
    send = library.HTTPTransport.handle_request
    send_async = library.AsyncHTTPTransport.handle_async_request
    no_reuse = library.Limits(max_keepalive_connections=0)
    no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the endpoint is plain HTTP, and they are slow to read

    def signed(request: Any) -> Any:
        if request.url.netloc == address and (caller := current_caller.get()):
            caller.sign(request.headers)
        return request

    def handle_request(transport: Any, request: Any) -> Any:
        return send(transport, signed(request))

    async def handle_async_request(transport: Any, request: Any) -> Any:
        if request.url.netloc == address:  # a pool of connections belongs to one event loop, which the client outlives
            transport = library.AsyncHTTPTransport(verify=no_certificates, limits=no_reuse)
        return await send_async(transport, signed(request))

    library.HTTPTransport.handle_request = handle_request
    library.AsyncHTTPTransport.handle_async_request = handle_async_request
