"""HTTP responses: objects, streams of events, and errors in the form of the API that was called."""

import json

from starlette.responses import Response

from nemo_rl.agents.chat import ContextFull, RefusedRequest
from nemo_rl.agents.endpoint.call import Reply
from nemo_rl.agents.endpoint.fields import Json

# The kind of error at Anthropic, and its code at OpenAI. The SDKs retry none of these statuses.
_ERRORS = {
    400: ("invalid_request_error", None),
    401: ("authentication_error", "invalid_api_key"),
    404: ("not_found_error", "unknown_url"),
    413: ("request_too_large", "request_too_large"),
    415: ("invalid_request_error", "unsupported_encoding"),
}


def success(reply: Reply) -> Response:
    if isinstance(reply, dict):
        return _json(200, reply)
    return Response("".join(map(_event, reply)), media_type="text/event-stream")


def _event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


def error(
    anthropic: bool, status: int, message: str, parameter: str | None = None, code: str | None = None
) -> Response:
    kind, usual_code = _ERRORS[status]
    if anthropic:
        return _json(status, {"type": "error", "error": {"type": kind, "message": message}})
    details = {"message": message, "type": "invalid_request_error", "param": parameter, "code": code or usual_code}
    return _json(status, {"error": details})


def refusal(anthropic: bool, refused: RefusedRequest) -> Response:
    return error(anthropic, 400, f"{refused.parameter}: {refused}", refused.parameter)


def context_full(route: str, full: ContextFull) -> Response:
    """Agents look for these phrases, and for the code, to learn that they must shorten their history."""
    if route.startswith("/messages"):
        return error(True, 400, f"prompt is too long: {full.tokens} tokens > {full.limit} maximum")
    message = f"This model's maximum context length is {full.limit} tokens. However, you sent {full.tokens} tokens."
    if route == "/responses":
        message = f"Your input exceeds the context window of this model. {message}"
    return error(False, 400, message, "input" if route == "/responses" else "messages", "context_length_exceeded")


def _json(status: int, content: Json) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")  # in ASCII, so any text can be sent
