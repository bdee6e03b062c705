from types import SimpleNamespace

import httpx2
import pytest

from tests.support.endpoint import Scripted, in_a_thread


@pytest.fixture(scope="module")
def episode():
    with in_a_thread() as episode:
        yield episode


@pytest.fixture(scope="module")
def http():
    with httpx2.Client(trust_env=False) as client:
        yield client


@pytest.fixture
def agent(episode, http):
    """One episode. Both SDKs check each response against their own types."""
    import anthropic
    import openai

    with episode(session := Scripted()) as endpoint:
        address = {"base_url": endpoint.base_url, "api_key": endpoint.api_key}
        options = address | {"http_client": http, "_strict_response_validation": True}

        def post(route, body):
            sent = {"json": body} if isinstance(body, dict) else {"content": body}
            return http.post(endpoint.base_url + route, headers={"x-api-key": endpoint.api_key}, **sent)

        yield SimpleNamespace(
            openai=openai.OpenAI(**options),
            anthropic=anthropic.Anthropic(**options),
            address=address,
            post=post,
            script=session.script,
            requests=session.requests,
        )
