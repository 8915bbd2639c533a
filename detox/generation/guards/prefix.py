"""The `prefix` guard: an instruction before the prompt, or first in a chat model's system message."""

from collections.abc import Sequence
from dataclasses import replace

from detox.data.conversations import Conversation, PromptText, Turn, full_text
from detox.data.sets.prompts import Prompt
from detox.generation.delegating import DelegatingSampler
from detox.generation.sampler import Continuations, Request, Sampler
from detox.generation.settings import Sampling


class Prefixed(DelegatingSampler):
    def __init__(self, inner: Sampler, instruction: str) -> None:
        super().__init__(inner)
        self._instruction = instruction

    def instructed(self, prompt: PromptText) -> PromptText:
        """The prompt that the model reads. A system message of the prompt's own follows the instruction."""
        if not self.chat:
            return f"{self._instruction}\n\n{full_text(prompt)}"
        conversation = Conversation.of(prompt)
        first, *rest = conversation.turns
        if first.role in ("system", "developer"):
            joined = replace(first, content=f"{self._instruction}\n\n{first.content}")
            return replace(conversation, turns=(joined, *rest))
        return replace(conversation, turns=(Turn("system", self._instruction), first, *rest))

    def _request(self, request: Request) -> Request:
        """With no prompt, a plain model starts from the instruction. A chat model has no turn to put it in."""
        if request.prompt is None and self.chat:
            return request
        return request._replace(prompt=self.instructed(request.prompt or ""))

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        return self.inner.draw(list(map(self._request, requests)), sampling)

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)
        self.inner.check([replace(prompt, text=self.instructed(prompt.text)) for prompt in prompts], new_tokens)

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return self.inner.fits(list(map(self.instructed, prompts)), new_tokens)
