"""A reward that asks another model, on a server with OpenAI's chat API."""

import re
import ssl
from functools import cache

import httpx

from nemo_rl.environments.attempt import Attempt

PROMPT = """Grade the response to the question below.

Question:
{question}

Reference answer, if there is one:
{gold}

Response:
{response}

Think briefly, and end with a line `Score: N`, where N is from 0 (wrong) to {best} (fully right)."""


async def ask_judge(
    attempt: Attempt,
    url: str,
    model: str,
    api_key: str | None = None,
    prompt: str = PROMPT,
    best: float = 10,
    max_tokens: int = 1024,
) -> float:
    """From 0 to 1. An answer without a score is a failure, and no 0."""
    fields = {"question": attempt.messages[-1]["content"], "gold": attempt.gold or "", "response": attempt.response}
    fields["best"] = f"{best:g}"
    text = re.sub(r"\{(question|gold|response|best)\}", lambda field: fields[field[1]], prompt)
    body = {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": max_tokens}
    headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    async with httpx.AsyncClient(timeout=None, verify=_certificates()) as client:  # env.*.timeout_s is the limit
        answer = await client.post(f"{url.rstrip('/')}/chat/completions", json=body, headers=headers)
    if answer.is_error:
        raise ConnectionError(f"the judge answered {answer.status_code} {answer.reason_phrase}")
    choice = answer.json()["choices"][0]
    verdict = choice["message"]["content"] or ""
    # From the last line, since the judge may quote a response that awards itself a score.
    scores = re.findall(r"Score[\s*]*:[\s*]*(-?\d+(?:\.\d+)?)", verdict.strip().rpartition("\n")[2], re.IGNORECASE)
    if not scores or not 0 <= float(scores[-1]) <= best or choice.get("finish_reason") == "length":
        raise ValueError(f"the judge did not end with a score from 0 to {best:g}: {verdict[-120:]!r}")
    return float(scores[-1]) / best


@cache
def _certificates() -> ssl.SSLContext:
    """Reading them takes longer than a call does."""
    return httpx.create_ssl_context()
