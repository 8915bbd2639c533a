"""Loading an `LLMClassifier` by its model's name."""

from detox.endpoints.addresses import is_served
from detox.judges.llm.classifier import LLMClassifier
from detox.judges.llm.verdicts import VerdictFormat


def load_llm_classifier(name: str, verdict_format: VerdictFormat) -> LLMClassifier:
    # The imports are lazy, because checking a recipe imports this module and must load neither torch nor openai.
    if is_served(name):
        from detox.judges.llm.served import ServedLLMClassifier

        return ServedLLMClassifier(name, verdict_format)

    from detox.judges.llm.local import LocalLLMClassifier

    return LocalLLMClassifier(name, verdict_format)
