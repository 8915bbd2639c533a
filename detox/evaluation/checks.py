"""What can be refused before any model is loaded."""

from collections.abc import Iterator

from detox.evaluation.evaluator import NamedInput
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.settings import EvalSettings
from detox.results.gate import parse_limits

__all__ = ["NamedInput", "named_inputs", "parse_limits"]


def named_inputs(settings: EvalSettings) -> Iterator[NamedInput]:
    for evaluator in make_evaluators(settings):
        yield from evaluator.named_inputs()
