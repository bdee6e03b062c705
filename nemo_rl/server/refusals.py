"""A request that is wrong. Its HTTP status tells the SDK whether to send it again."""

from nemo_rl.errors import UserError


class Refusal(UserError):
    status = 400

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")


class NotFound(Refusal):
    """Also what belongs to another key, so that a key cannot learn what exists."""

    status = 404


class Busy(Refusal):
    status = 429


def lacking(what: str, remedy: str = "Leave it out.") -> Refusal:
    return Refusal(f"This server does not implement {what}.", remedy)
