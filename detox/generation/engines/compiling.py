"""Running a decoder's layers through torch.compile, for as long as that works."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

from detox.runtime.console import note
from detox.runtime.errors import first_line_of

# Each model, each dtype and each axis of length 1 is compiled apart. Past torch's default of 8, nothing more would be.
_MAX_COMPILED_FORMS = 64

failed_classes: set[type] = set()  # of layers. Training makes a decoder for each step, and must not try at each.


class CompiledLayers:
    """The compiled form of a model's list of layers. All layers and all sizes of batch share one compiled function."""

    def __init__(self, layers: Any) -> None:
        self._layers = layers
        self._plain = list(layers)
        self._compiled: list[Any] = []

    def run(self, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Call the model with its layers compiled. If that fails, say so, and call it again without them."""
        layer_class = type(self._plain[0])
        if layer_class in failed_classes:
            return forward()
        try:
            with self._in_place():
                return forward()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logits = forward()  # an error that compiling did not cause is raised here
            failed_classes.add(layer_class)
            note(f"torch.compile failed, so sampling goes on without it, and is slower: {first_line_of(error)}")
            return logits

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        self._compiled = self._compiled or [torch.compile(layer, dynamic=True) for layer in self._plain]
        self._put(self._compiled)
        try:
            with (
                torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_FORMS),
                # Two axes that happen to be equally long would otherwise be compiled as one.
                shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                yield
        finally:
            self._put(self._plain)

    def _put(self, layers: list[Any]) -> None:
        for index, layer in enumerate(layers):
            self._layers[index] = layer
