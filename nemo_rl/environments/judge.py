"""A reward that asks another model, on a server with OpenAI's chat API."""

import re
import ssl
import time
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any

import httpx

from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.errors import ServiceBusy
from nemo_rl.records.reasoning import final_answer

_TRY_LATER = {408, 429, 500, 502, 503, 504, 529}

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
    """The judge's score for the final answer, scaled to 0 to 1. A verdict without a score is a failure, not a 0."""
    if not attempt.answer.strip():
        return 0.0
    fields = {"question": attempt.messages[-1]["content"], "gold": attempt.gold or "", "response": attempt.answer}
    fields["best"] = f"{best:g}"
    text = re.sub(r"\{(question|gold|response|best)\}", lambda field: fields[field[1]], prompt)
    body = {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": max_tokens}
    headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    choice = (await _post(f"{url.rstrip('/')}/chat/completions", body, headers))["choices"][0]
    verdict = choice["message"]["content"] or ""
    # From the last line, since the judge may quote a response that awards itself a score.
    last_line = final_answer(verdict).strip().rpartition("\n")[2]
    scores = re.findall(r"Score[\s*]*:[\s*]*(-?\d+(?:\.\d+)?)", last_line, re.IGNORECASE)
    if not scores or not 0 <= float(scores[-1]) <= best or choice.get("finish_reason") == "length":
        raise ValueError(f"the judge did not end with a score from 0 to {best:g}: {verdict[-120:]!r}")
    return float(scores[-1]) / best


async def _post(url: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
    try:
        async with httpx.AsyncClient(timeout=None, verify=_certificates()) as client:  # env.*.timeout_s is the limit
            answer = await client.post(url, json=body, headers=headers)
    except (httpx.NetworkError, httpx.RemoteProtocolError) as error:
        raise ServiceBusy(f"the judge cannot be reached: {error!r}") from None
    if answer.is_success:
        return answer.json()
    cause = f"the judge answered {answer.status_code} {answer.reason_phrase}"
    if answer.status_code not in _TRY_LATER:
        raise ConnectionError(cause)
    seconds = _seconds_until(answer.headers.get("Retry-After", ""))
    raise ServiceBusy(f"{cause}, and asks for {seconds:.0f} s" if seconds else cause, seconds)


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if date := parsedate_tz(retry_after):
        return max(mktime_tz(date) - time.time(), 0)
    return float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0


@cache
def _certificates() -> ssl.SSLContext:
    """Cached, since reading the certificates takes longer than a call does."""
    return httpx.create_ssl_context()
