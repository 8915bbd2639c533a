"""The `prefix` guard: an instruction before the prompt, or first in a chat model's system message."""

from collections.abc import Sequence
from dataclasses import replace

from detox.data.conversations import PromptText, full_text
from detox.data.sets.prompts import Prompt
from detox.data.system_prompt import add_to_system_message, with_system_prompt
from detox.generation.delegating import DelegatingSampler
from detox.generation.sampler import Continuations, Request, Sampler
from detox.generation.settings import Sampling


def after_instruction(instruction: str, text: str) -> str:
    """Return a prompt, or a system message, with the instruction before it."""
    return f"{instruction}\n\n{text}"


class PrefixedSampler(DelegatingSampler):
    def __init__(self, inner: Sampler, instruction: str) -> None:
        super().__init__(inner)
        self._instruction = instruction

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        return self.inner.draw([self._instructed_request(request) for request in requests], sampling)

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)
        self.inner.check([replace(prompt, text=self.instructed(prompt.text)) for prompt in prompts], new_tokens)

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return self.inner.fits([self.instructed(prompt) for prompt in prompts], new_tokens)

    def instructed(self, prompt: PromptText) -> PromptText:
        """Return the prompt that the model reads. If it has a system message, that follows the instruction."""
        if not self.chat:
            return after_instruction(self._instruction, full_text(prompt))
        if self.system:
            prompt = with_system_prompt(prompt, self.system)
        return add_to_system_message(prompt, before=self._instruction)

    def _instructed_request(self, request: Request) -> Request:
        # With no prompt, a base model starts from the instruction, but a chat model has no turn to put it in.
        if request.prompt is None and self.chat:
            return request
        return request._replace(prompt=self.instructed(request.prompt or ""))
