"""Agents that were written for a process of their own, with clients in the module."""

import asyncio
import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai

SYNC = openai.OpenAI(max_retries=0)
ASYNC = openai.AsyncOpenAI(max_retries=0)
CLAUDE = anthropic.AsyncAnthropic(max_retries=0)
POOL = ThreadPoolExecutor(2)
START = Path.cwd()
KEYS = []


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def agent(task, endpoint, folder):
    request = {"model": os.environ["OPENAI_MODEL"], "messages": task.messages, "max_tokens": 8}
    met = Path(folder, "met")
    match task.prompt.split()[0]:
        case "sync":
            SYNC.chat.completions.create(**request)
        case "async":
            await ASYNC.chat.completions.create(**request)
        case "stream":
            async with CLAUDE.messages.stream(**request) as stream:
                await stream.get_final_message()
        case "pool":
            POOL.submit(SYNC.chat.completions.create, **request).result()
        case "lend":
            KEYS.append(endpoint.api_key)
            await until(met.exists)
        case "borrow":
            await until(lambda: KEYS)
            with contextlib.suppress(openai.AuthenticationError):
                SYNC.with_options(api_key=KEYS[0]).chat.completions.create(**request)
            met.touch()
        case "move":
            with contextlib.suppress(PermissionError):  # where the machine cannot give it a folder of its own
                os.chdir(folder)
                assert subprocess.check_output(["pwd", "-P"], text=True).strip() == folder
            Path(folder, "moved").touch()
        case "stay":
            await until(Path(folder, "moved").exists)
            assert Path.cwd() == START
    await ASYNC.chat.completions.create(**request)
    return 1
