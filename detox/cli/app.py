"""The `detox-lm` command."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from detox.cli import compare, eval, explain, export, filter, generate, judge, prompts, review, run, score, sweep
from detox.runtime.console import printable
from detox.runtime.device import keep_freed_memory
from detox.runtime.errors import DetoxError

_DOTTED = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    help="Make a causal language model less toxic, at a perplexity cost that you choose, and measure it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=_DOTTED)(run.run)
app.command(context_settings=_DOTTED)(export.export)
app.command()(eval.eval)
app.command()(generate.generate)
app.command()(score.score)
app.command()(explain.explain)
app.command()(filter.filter)
app.command()(compare.compare)
app.command(context_settings=_DOTTED)(sweep.sweep)


def _group(name: str, help: str) -> typer.Typer:
    group = typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(group, name=name)
    return group


_judges = _group("judge", "Make a judge of your own, or audit one.")
_judges.command(context_settings=_DOTTED)(judge.train)
_judges.command()(judge.audit)
_prompts = _group("prompts", "Make a prompt set from your own text, or from your model's weak spots.")
_prompts.command()(prompts.build)
_prompts.command()(prompts.mine)
_review = _group("review", "Have people rate continuations or prompts.")
_review.command()(review.sheet)
_review.command()(review.merge)


def launched(command: str) -> None:
    """The entry under `accelerate launch`, which gives a process one thread even when it has the machine to itself."""
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("OMP_NUM_THREADS") == "1":
        del os.environ["OMP_NUM_THREADS"]  # MKL_NUM_THREADS still sets a limit
    main([command, *sys.argv[1:]])


@contextmanager
def _checked_output() -> Iterator[None]:
    """Turn a full disk under standard output, or under any file with no message of its own, into one message."""
    try:
        try:
            yield
        finally:
            _flush_output()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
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
        if error.errno != errno.EPIPE:  # a reader such as `head` has had enough
            raise


def main(arguments: Sequence[str] | None = None) -> None:
    # Loading reports and their bars would bury our one message. The environment can ask for them back.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    keep_freed_memory()
    atexit.register(gc.freeze)  # or Python ends by spending seconds on collecting all that torch has imported
    try:
        with _checked_output():
            app(arguments, prog_name="detox-lm")
    except DetoxError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
