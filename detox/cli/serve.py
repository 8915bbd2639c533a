"""`detox-lm serve`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.server.settings import ServeSettings

_MODEL_HELP = "openai:NAME@URL; or a Hub name or the folder of a model or a run, for which a server is started."


@options.with_settings(ServeSettings)
def serve(settings: dict[str, Any], model: Annotated[str, typer.Argument(help=_MODEL_HELP)]) -> None:
    """Serve a model behind the guards, with OpenAI's API and Prometheus metrics."""
    detox.serve(model, **settings)
