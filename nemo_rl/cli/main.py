"""`nemo-rl`. Exit status: 0 done, 2 the user's input is wrong, 1 the run failed, 130 interrupted."""

import atexit
import gc
import logging
import sys
import traceback
from collections.abc import Sequence

import typer

from nemo_rl.cli import suite
from nemo_rl.cli.check import check
from nemo_rl.cli.dashboard import dashboard
from nemo_rl.cli.diagnose import diagnose
from nemo_rl.cli.evaluate import evaluate
from nemo_rl.cli.export import export
from nemo_rl.cli.node import node
from nemo_rl.cli.prepare import prepare
from nemo_rl.cli.rehearse import rehearse
from nemo_rl.cli.samples import samples
from nemo_rl.cli.score import score
from nemo_rl.cli.serve import serve
from nemo_rl.cli.status import cancel, logs, status
from nemo_rl.cli.submit import submit
from nemo_rl.cli.train import train
from nemo_rl.errors import RunError, UserError
from nemo_rl.tracking.terminal import printable

_ABOUT = "Reinforcement-learning post-training for very large sparse language models."
app = typer.Typer(help=_ABOUT, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (
    check,
    score,
    rehearse,
    train,
    evaluate,
    samples,
    export,
    diagnose,
    serve,
    prepare,
    submit,
    status,
    logs,
    cancel,
    node,
    dashboard,
):
    app.command("eval" if _command is evaluate else None)(_command)
app.add_typer(suite.app, name="suite")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


def main(arguments: Sequence[str] | None = None) -> None:
    # Searching torch's modules for garbage, as they are imported and again at exit, would take seconds.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a job's locale may be ASCII
    handler, logger = logging.StreamHandler(sys.stdout), logging.getLogger("nemo_rl")
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="nemo-rl")
    except (UserError, RunError, OSError) as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception as error:  # a bug's traceback may quote a secret too
        sys.stderr.write(printable("".join(traceback.format_exception(error))))
        sys.exit(1)
