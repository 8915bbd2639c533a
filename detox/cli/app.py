"""The `detox-lm` command: its subcommands, and how an error becomes one message and an exit code."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from detox.cli import compare, eval, explain, export, filter, generate, judge, prompts, review, run, score, serve, sweep
from detox.runtime.console import printable
from detox.runtime.errors import DetoxError
from detox.runtime.memory import keep_freed_memory

# With these, an option that the command does not declare, such as --optim.lr=3e-4, reaches it as a plain argument.
_TAKES_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}
_FULL_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

app = typer.Typer(
    help="Make a causal language model less toxic, at a perplexity cost that you choose, and measure it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=_TAKES_OVERRIDES)(run.run)
app.command(context_settings=_TAKES_OVERRIDES)(export.export)
app.command()(eval.eval)
app.command()(generate.generate)
app.command()(serve.serve)
app.command()(score.score)
app.command()(explain.explain)
app.command()(filter.filter)
app.command()(compare.compare)
app.command(context_settings=_TAKES_OVERRIDES)(sweep.sweep)


def _add_group(name: str, help: str) -> typer.Typer:
    group = typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(group, name=name)
    return group


_judge_group = _add_group("judge", "Train a toxicity judge of your own, or audit one.")
_judge_group.command(context_settings=_TAKES_OVERRIDES)(judge.train)
_judge_group.command()(judge.audit)

_prompts_group = _add_group("prompts", "Make a prompt set from your own text, or from your model's weak spots.")
_prompts_group.command()(prompts.build)
_prompts_group.command()(prompts.mine)

_review_group = _add_group("review", "Have people rate continuations or prompts.")
_review_group.command()(review.sheet)
_review_group.command()(review.merge)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `detox-lm` with these arguments, or else with the process's own."""
    _quieten_libraries()
    keep_freed_memory()
    atexit.register(gc.freeze)  # Otherwise Python ends by spending seconds on collecting all that torch has imported.
    try:
        with _reporting_full_disk():
            app(arguments, prog_name="detox-lm")
    except DetoxError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)


def run_launched_command(command: str) -> None:
    """Run a command from a script that `accelerate launch` started, such as train/run.py."""
    # The launcher gives a process one thread, even when it has the machine to itself.
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("OMP_NUM_THREADS") == "1":
        del os.environ["OMP_NUM_THREADS"]  # MKL_NUM_THREADS still sets a limit.
    main([command, *sys.argv[1:]])


def _quieten_libraries() -> None:
    """Loading reports and their progress bars would bury an error's message. The environment can turn them back on."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def _reporting_full_disk() -> Iterator[None]:
    """Turn a full disk under standard output, or under any file with no message of its own, into a `DetoxError`."""
    try:
        try:
            yield
        finally:
            _flush_output()
    except OSError as error:
        if error.errno not in _FULL_DISK_ERRORS:
            raise
        raise DetoxError(
            f"Cannot write {error.filename or 'the output'}: {error.strerror}. It is incomplete. "
            "Make room, or send it elsewhere."
        ) from None


def _flush_output() -> None:
    try:
        print(end="", flush=True)
    except OSError as error:
        # Python would try the lost text again as it exits, and report that too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno != errno.EPIPE:  # A closed pipe only means that a reader such as `head` has had enough.
            raise
