"""The two ways in which a command fails. Both reach the user as a message, with no traceback."""


class UserError(Exception):
    """The user's input is wrong: exit status 2."""


class RunError(Exception):
    """The run failed: exit status 1."""


class WorkerLost(RunError):
    """A worker died or hung. Unlike a wrong result, that need not happen again in a new process."""
