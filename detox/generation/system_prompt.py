"""The user's system prompt, for a sampler that has no chat template of its own to put it in."""

from collections.abc import Sequence

from detox.data.conversations import PromptText
from detox.data.system_prompt import with_system_prompt
from detox.endpoints.usage import Usage
from detox.generation.delegating import DelegatingSampler
from detox.generation.sampler import Continuations, Request, Sampler
from detox.generation.settings import Sampling
from detox.runtime.hashing import Identity, digest


class SystemPromptSampler(DelegatingSampler):
    def __init__(self, inner: Sampler, system: str) -> None:
        super().__init__(inner)
        self.system = system

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        return self.inner.draw([self._with_system(request) for request in requests], sampling)

    def identity(self) -> Identity:
        model = self.inner.identity()
        return Identity(model.fingerprint, digest(model.exact, self.system))

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return self.inner.fits([with_system_prompt(prompt, self.system) for prompt in prompts], new_tokens)

    def usage(self, prompts: Sequence[PromptText], sampling: Sampling) -> Usage | None:
        return self.inner.usage([with_system_prompt(prompt, self.system) for prompt in prompts], sampling)

    def _with_system(self, request: Request) -> Request:
        if request.prompt is None:
            return request
        return request._replace(prompt=with_system_prompt(request.prompt, self.system))
