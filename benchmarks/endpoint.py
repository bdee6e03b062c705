"""The time that the endpoint adds to an agent's call, with many episodes in flight and after many turns.

    python benchmarks/endpoint.py [--episodes 512] [--turns 16] [--latency 2] [--tokenizer NAME]

The server, the sessions, the tokenizer and the parser are the product's, with Qwen3's chat template from trl's package.
A stand-in engine answers every call with reasoning and a tool call. The agents, in a second process, send their whole
history in each call, and a third of them speak each API. They write their own HTTP, so no SDK's time is counted.
"""

import argparse
import asyncio
import gc
import importlib.util
import json
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from nemo_rl.agents.endpoint.server import Endpoint, serving
from nemo_rl.agents.tokens.session import TokenSession
from nemo_rl.agents.tokens.settings import SessionSettings
from nemo_rl.agents.tokens.template import Template
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.responses import ResponseParser
from nemo_rl.records.sampling import Completion, Sampling
from nemo_rl.runtime.http import listening, running, url_of

APIS = ("chat/completions", "responses", "messages")
EARLIER_TURNS, REPEATS = (1, 16, 128), 5
PROSE = "The test fails because the function returns before it has closed the file, so look at its callers next. "
SYSTEM, RESULT = PROSE * 20, "    if not path.exists():\n        return None\n" * 22  # 2 KB and 1 KB
SAID = (
    f'<think>\n{PROSE * 4}\n</think>\n\n<tool_call>\n{{"name": "tool0", "arguments": {{"path": "a.py"}}}}\n</tool_call>'
)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": PROSE}}, "required": ["path"]}
TOOLS = [{"name": f"tool{number}", "description": PROSE * 2} for number in range(8)]


def opening(api):
    """A request's text, up to its history."""
    if api == "chat/completions":
        tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in TOOLS]
        return json.dumps({"tools": tools, "messages": [{"role": "system", "content": SYSTEM}]})[:-2] + ","
    if api == "responses":
        tools = [tool | {"type": "function", "parameters": SCHEMA} for tool in TOOLS]
        return json.dumps({"tools": tools, "instructions": SYSTEM, "input": []})[:-2]
    tools = [tool | {"input_schema": SCHEMA} for tool in TOOLS]
    return json.dumps({"tools": tools, "system": SYSTEM, "thinking": {"type": "adaptive"}, "messages": []})[:-2]


def next_items(api, reply, result):
    if api == "chat/completions":
        message = reply["choices"][0]["message"]
        return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]
    if api == "responses":
        output = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": result}
        return [*reply["output"], output]
    block = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": result}
    return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [block]}]


async def connect(endpoint, api):
    url = urlsplit(endpoint.base_url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"POST /v1/{api} HTTP/1.1\r\nHost: {url.netloc}\r\nx-api-key: {endpoint.api_key}\r\n"

    async def post(body):
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        headers = await reader.readuntil(b"\r\n\r\n")
        content = await reader.readexactly(int(headers.partition(b"content-length: ")[2].split()[0]))
        assert headers.startswith(b"HTTP/1.1 200"), content
        return content

    return post


async def agent(endpoint, api, number, turns, spread):
    """Returns each call's seconds, and the last body. It pauses for a random time as it starts, and for each tool."""
    post, rng, seconds = await connect(endpoint, api), random.Random(number), []
    history = (opening(api) + json.dumps({"role": "user", "content": f"Mend bug {number}."})).encode()
    await asyncio.sleep(rng.random() * spread)
    for turn in range(turns):
        body, start = history + b"]}", time.perf_counter()
        reply = await post(body)
        seconds.append(time.perf_counter() - start)
        history += b"," + msgspec.json.encode(next_items(api, json.loads(reply), f"{number} {turn}\n{RESULT}"))[1:-1]
        await asyncio.sleep(rng.random() * spread / 5)
    return seconds, body


def agents(endpoints, apis, turns, spread):
    async def main():
        pairs = enumerate(zip(endpoints, apis, strict=True))
        return await asyncio.gather(*(agent(endpoint, api, n, turns, spread) for n, (endpoint, api) in pairs))

    return asyncio.run(main())


def repeat(endpoint, body, times):
    async def main():
        post = await connect(endpoint, "")
        for _ in range(times):
            await post(body)

    asyncio.run(main())


class Bench:
    def __init__(self, name, pool):
        file = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja"
        tokenizer = Tokenizer(TokenizerConfig(name=name, chat_template=str(file)), None)
        self.template, self.parser = Template(tokenizer, [tokenizer.hf.eos_token_id]), ResponseParser(tokenizer)
        tokens = np.array([*tokenizer.hf.encode(SAID, add_special_tokens=False), tokenizer.hf.eos_token_id], np.int32)
        self.said = Completion(tokens, np.zeros(len(tokens), np.float32), "stop", np.zeros(len(tokens), np.int32))
        self.pool = pool

    async def in_the_other_process(self, function, *arguments):
        return await asyncio.wrap_future(self.pool.submit(function, *arguments))

    async def episodes(self, server, apis, turns, latency):
        """Returns what the agents return, and this process's processor time as each call reached the engine."""
        clock = []

        async def engine(request):
            clock.append(time.process_time())
            await asyncio.sleep(latency)
            return self.said

        settings = SessionSettings("env.agent", Sampling(), Sampling(), 1024, 1 << 18, 1 << 20)
        sessions = [TokenSession(self.template, self.parser, settings, seed, engine) for seed in range(len(apis))]
        async with AsyncExitStack() as stack:
            endpoints = [await stack.enter_async_context(server.episode(session)) for session in sessions]
            results = await self.in_the_other_process(agents, endpoints, apis, turns, latency)
        for session in sessions:  # every call went on from the tokens of the one before
            trajectory = session.trajectory(0)
            assert not trajectory.branches and len(trajectory.logprobs) == turns * len(self.said.tokens)
        return results, clock

    async def reading(self, body):
        """The processor time of the same HTTP server when it only parses the request's JSON."""
        clock = []

        async def app(scope, receive, send):
            msgspec.json.decode(await Request(scope, receive).body())
            clock.append(time.process_time())
            await Response(b"{}")(scope, receive, send)

        with listening("127.0.0.1", 0, "") as listener:
            async with running(app, listener):
                await self.in_the_other_process(repeat, Endpoint(url_of(listener), "", ""), body, 5 * REPEATS)
        return np.median(np.diff(clock))


async def main(bench, options):
    async with serving("policy") as server:
        await bench.episodes(server, APIS, 3, 0)  # the template is compiled and examined once
        gc.set_threshold(200_000)  # both as in a run's driver
        gc.freeze()
        print(
            "| API | Earlier turns | Request, KB | A call, ms of CPU | Reading it, ms of CPU |\n|---|---|---|---|---|"
        )
        for api in APIS:
            for turns in EARLIER_TURNS:
                runs = [await bench.episodes(server, [api], turns + 1, 0) for _ in range(REPEATS)]
                call, body = np.median([clock[-1] - clock[-2] for _, clock in runs]), runs[0][0][0][1]
                reading = await bench.reading(body)
                print(
                    f"| {api} | {turns} | {len(body) / 1e3:.0f} | {call * 1e3:.2f} | {reading * 1e3:.2f} |", flush=True
                )
        if options.episodes:
            apis = [APIS[number % len(APIS)] for number in range(options.episodes)]
            results, clock = await bench.episodes(server, apis, options.turns, options.latency)
            added = 1e3 * (np.array([seconds for seconds, _ in results]) - options.latency)
            print(f"\n{options.episodes} episodes of {options.turns} calls, each {options.latency} s in the engine.")
            print(
                "Added to a call: median {:.1f} ms, p90 {:.1f}, p99 {:.1f}.".format(*np.percentile(added, [50, 90, 99]))
            )
            print(f"Added to a first call, which renders the whole prompt: median {np.median(added[:, 0]):.1f} ms.")
            print(f"The driver's processor time: {1e3 * (clock[-1] - clock[0]) / len(clock):.2f} ms a call.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=512)
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--latency", type=float, default=2.0, help="seconds that the engine takes for a response")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its EOS must be <|im_end|>")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()  # forks before the tokenizer has threads
        asyncio.run(main(Bench(options.tokenizer, pool), options))
