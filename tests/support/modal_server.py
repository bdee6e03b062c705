"""A stand-in for Modal's servers, on loopback, for the real client. It notes what it is sent, and starts nothing.

A volume is a folder. Run as a module, this is a container: it calls a function as Modal's runtime does.
"""

import asyncio
import contextlib
import http.server
import importlib
import pickle
import socket
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote, unquote

import grpclib.server
from grpclib import GRPCError, Status
from modal_proto import api_grpc, api_pb2


class _Files(http.server.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return unquote(path)

    def log_message(self, *_):
        pass


class ModalStandIn:
    def __init__(self, volumes, secrets):
        self.volumes, self.secrets = volumes, secrets  # folders by name; names
        self.requests, self.results, self.logs = defaultdict(list), {}, ""

    def __mapping__(self):
        unimplemented = type("Unimplemented", (api_grpc.ModalClientBase,), {})
        unimplemented.__abstractmethods__ = frozenset()
        handlers = unimplemented().__mapping__().items()
        return {
            path: handler._replace(func=self._handler(path.rpartition("/")[2], handler)) for path, handler in handlers
        }

    def _handler(self, name, handler):
        async def handle(stream):
            self.requests[name].append(request := await stream.recv_message())
            await stream.send_message(handler.reply_type(**self._reply(name, request)))

        return handle

    def _reply(self, name, request):
        number = len(self.requests[name])
        match name:
            case "EnvironmentGetOrCreate":
                return {"environment_id": "en-1", "metadata": {"settings": {"image_builder_version": "2025.06"}}}
            case "AppCreate":
                return {"app_id": f"ap-{number}"}
            case "AppGetLogs":
                return {"app_done": True}
            case "ImageGetOrCreate" | "ImageJoinStreaming":
                built = {"result": {"status": api_pb2.GenericResult.GENERIC_STATUS_SUCCESS}}
                return built | ({"image_id": f"im-{number}"} if name == "ImageGetOrCreate" else {})
            case "MountPutFile":
                return {"exists": True}
            case "MountGetOrCreate":
                return {"mount_id": f"mo-{number}"}
            case "SecretGetOrCreate":
                _require(request.env_dict or request.deployment_name in self.secrets, request.deployment_name)
                return {"secret_id": f"st-{request.deployment_name or number}"}
            case "VolumeGetOrCreate":
                _require(request.deployment_name in self.volumes, request.deployment_name)
                return {"volume_id": f"vo-{request.deployment_name}", "metadata": {"version": 2}}
            case "VolumeListFiles2":
                return {"entries": [{"path": f"{request.path}/{own.name}"} for own in self._path(request).iterdir()]}
            case "VolumeGetFile2":
                size = (path := self._path(request)).stat().st_size
                return {"get_urls": [f"{self._files_url}{quote(str(path))}"], "size": size, "len": size}
            case "FunctionPrecreate":
                return {"function_id": "fu-1"}
            case "FunctionCreate":
                data = {"ranked_functions": [{"function": request.function}]}
                handle = {"function_name": request.function.function_name}
                return {"function_id": "fu-1", "function_data": data, "handle_metadata": handle}
            case "FunctionMap":
                return {"function_call_id": f"fc-{number}", "pipelined_inputs": [{"input_id": "in-1"}]}
            case "FunctionGetOutputs" if result := self.results.get(request.function_call_id):
                return {"outputs": [{"result": result, "data_format": api_pb2.DATA_FORMAT_PICKLE}]}
            case "FunctionGetOutputs":
                return {"num_unfinished_inputs": 1}
            case "FunctionCallCancel":
                terminated = api_pb2.GenericResult.GENERIC_STATUS_TERMINATED
                self.results[request.function_call_id] = {"status": terminated, "exception": "cancelled"}
            case "FunctionCallFromId":
                return {"metadata": {"app_id": "ap-1", "function_id": "fu-1"}}
            case "FunctionCallGetInfo":
                return {"info": {"created_at": time.time() - 5}}
            case "AppCountLogs":
                return {"buckets": [{"bucket_start_at": request.since, "stdout_logs": 1}]}
            case "AppFetchLogs":
                return {"batches": [{"items": [{"data": self.logs, "file_descriptor": 1}]}]}
        return {}

    def _path(self, request):
        path = self.volumes[request.volume_id.removeprefix("vo-")] / request.path.lstrip("/")
        _require(path.exists(), request.path)
        return path

    def returns(self, call, value):
        self.results[call] = {"status": api_pb2.GenericResult.GENERIC_STATUS_SUCCESS, "data": pickle.dumps(value)}

    @property
    def function(self):
        return self.requests["FunctionCreate"][-1].function

    def container(self, folder, rank=0, addresses=()):
        """The command and the variables of a container for the latest call."""
        calls = self.requests["FunctionMap"]
        file, function = folder / f"container-{rank}.pickle", self.function
        call = (function.module_name, function.function_name, calls[-1].pipelined_inputs[0].input.args)
        file.write_bytes(pickle.dumps((*call, f"fc-{len(calls)}", rank, list(addresses))))
        made = [request.env_dict for request in self.requests["SecretGetOrCreate"] if request.env_dict]
        return [sys.executable, "-P", __file__, file], self.env | dict(made[-1])

    @contextlib.contextmanager
    def serving(self):
        address = "127.0.0.1"
        loop, listener = asyncio.new_event_loop(), socket.create_server((address, 0))
        files = http.server.ThreadingHTTPServer((address, 0), _Files)
        url, self._files_url = f"http://{address}:{listener.getsockname()[1]}", f"http://{address}:{files.server_port}"
        self.env = {"MODAL_SERVER_URL": url, "MODAL_STREAMS_URL": url, "MODAL_CONFIG_PATH": "/no/modal.toml"}
        self.env |= {"MODAL_TOKEN_ID": "ak-stand-in", "MODAL_TOKEN_SECRET": "as-stand-in", "no_proxy": address}

        async def start():
            await (server := grpclib.server.Server([self])).start(sock=listener)
            return server

        server = loop.run_until_complete(start())
        for serve in (loop.run_forever, files.serve_forever):
            threading.Thread(target=serve, daemon=True).start()
        try:
            yield self
        finally:
            loop.call_soon_threadsafe(server.close)
            loop.call_soon_threadsafe(loop.stop)
            files.shutdown()
            files.server_close()


def _require(condition, name):
    if not condition:
        raise GRPCError(Status.NOT_FOUND, f"'{name}' not found")


if __name__ == "__main__":
    import signal

    from modal import _cluster
    from modal._runtime.execution_context import _set_current_context_ids

    signal.signal(signal.SIGINT, signal.default_int_handler)
    module, name, arguments, call, rank, addresses = pickle.loads(Path(sys.argv[1]).read_bytes())
    _set_current_context_ids(["in-1"], [call], [""])
    if addresses:
        _cluster.current_cluster_context = _cluster.ClusterContext(rank, "cu-1", [], addresses, [])
    args, kwargs = pickle.loads(arguments)
    print("returned", vars(importlib.import_module(module))[name](*args, **kwargs))
