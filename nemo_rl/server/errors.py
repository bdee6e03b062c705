"""The errors that a client's request can get. The HTTP status tells the SDK whether to send the request again."""

from nemo_rl.errors import UserError


class ApiError(UserError):
    status = 400

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")


class NotFound(ApiError):
    """What belongs to another key is not found either, so that a key cannot learn what exists."""

    status = 404


class TooManyRequests(ApiError):
    status = 429


def unsupported(what: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(f"This server does not implement {what}.", remedy)
