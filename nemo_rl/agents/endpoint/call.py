"""One HTTP request of an episode, as an API's handler sees it, and what the handler gives back."""

from dataclasses import dataclass, replace

from nemo_rl.agents.chat import ChatRequest, ChatResponse, Session
from nemo_rl.agents.endpoint.fields import Json
from nemo_rl.agents.endpoint.histories import Histories
from nemo_rl.agents.endpoint.stored import StoredResponses


@dataclass(frozen=True)
class Call:
    body: Json
    is_retry: bool
    model: str
    session: Session
    histories: Histories
    stored: StoredResponses

    async def complete(self, request: ChatRequest, parallel_tool_calls: bool) -> ChatResponse:
        response = await self.session.complete(replace(request, is_retry=True) if self.is_retry else request)
        return response if parallel_tool_calls else replace(response, tool_calls=response.tool_calls[:1])


# An object, or the events of a stream. An event that has a `type` is sent under that name.
Reply = Json | list[Json | str]
