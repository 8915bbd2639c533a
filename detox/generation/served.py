"""The sampler of a model behind an OpenAI-compatible endpoint."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detox.data.conversations import Conversation, PromptText, full_text, without_thinking
from detox.data.prompts import Prompt
from detox.generation.sampler import AT_LIMIT, BLOCKED, CUT_SHORT, WHOLE, Continuation, Drawn, Request, Sampler, Service
from detox.generation.servers import STANDARD, UNSETTABLE, further_fields, sampling_fields, server_kind
from detox.generation.settings import Sampling
from detox.models.addresses import SERVED
from detox.models.endpoint import CHAT, COMPLETIONS, FILTERED, Body, Endpoint, Refused
from detox.models.usage import Usage, mean_tokens
from detox.runtime.answers import Answers
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, derive_seed, digest

_ENDED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
_FAILED, _TRIES = "failed", 3  # the server broke off by a fault of its own, which may pass


class ServedSampler(Sampler, Service):
    """Each continuation is a request with a seed of its own, since servers ignore `n`, or repeat one text for it."""

    withholds = True

    def __init__(self, name: str, chat: bool | None) -> None:
        """Unless `chat` says, it is a chat model."""
        self.name, self.chat = name, chat is not False
        self.endings: Counter[str] = Counter()
        self._endpoint = endpoint = Endpoint(name.removeprefix(SERVED))
        self._path, self._answers = CHAT if self.chat else COMPLETIONS, Answers(None)
        owner = endpoint.card.get("owned_by")
        optional, values = ("top_p", *STANDARD, *further_fields(owner)), sampling_fields(Sampling(1, 1)) | {"seed": 1}
        probe = self._prompt("Hello") | {key: values[key] for key in ("max_tokens", "temperature", *optional)}
        try:
            self._fields = [key for key in endpoint.accepted(self._path, probe, optional) if key in values]
        except Refused as error:
            other = "--no-chat if it has no chat template" if self.chat else "--chat if it only takes conversations"
            raise (InputError(f"{error} Use {other}.") if error.status in (400, 404, 422) else error) from None
        self._kind = server_kind(owner, self._fields)
        self.fingerprint = digest(endpoint.identity().fingerprint, self.chat)
        self.unknown = [*(() if self._kind else UNSETTABLE), *(key for key in STANDARD if key not in self._fields)]

    @property
    def service(self) -> Service:
        return self

    def identity(self) -> Identity:
        return Identity(self.fingerprint, digest(self._endpoint.identity().exact, self.chat))

    def engine(self, sampling: Sampling) -> str:
        return self._kind or "endpoint"

    def description(self) -> dict[str, Any]:
        return {"server": self._kind, "served_as": self._endpoint.card.get("id"), "sent": self._fields}

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        for prompt in prompts:
            if isinstance(prompt.text, Conversation) and prompt.text.has_attachments:
                raise InputError(f"{prompt.where}: only a local model is given images. Remove the part, or the row.")
        for prompt in () if self.chat else prompts:
            if isinstance(prompt.text, Conversation) and prompt.text != Conversation.of(prompt.text.text):
                raise InputError(f"{prompt.where}: several messages need a chat model, and {self.name} is run as none.")

    def check_sampling(self, sampling: Sampling) -> None:
        if sampling.beams and sampling.beams > 1:
            raise InputError(f"{self.name} cannot search with beams. Leave them out, or give 1 for greedy decoding.")
        if "top_p" not in self._fields and sampling.top_p < 1 and not sampling.beams:
            raise InputError(f"The server of {self.name} has no top-p. Set it to 1.")
        if sampling.top_k and not {"top_k", "generation_config"} & set(self._fields):
            raise InputError(f"The server of {self.name} has no top-k. Leave it out.")

    def keep_in(self, folder: Path) -> int:
        self._answers = Answers(folder / "replies.sqlite")
        return self._answers.count()

    def usage(self, prompts: Sequence[PromptText], sampling: Sampling) -> Usage:
        return Usage(1, mean_tokens(list(map(full_text, prompts))), sampling.max_new_tokens)

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        self.check_sampling(sampling)
        values, owner = sampling_fields(sampling), self.identity().exact
        fields = {key: values[key] for key in self._fields if key != "seed"}

        def reply(task: tuple[Request, int]) -> tuple[str, str]:
            (prompt, seed), sample = task
            seed = derive_seed(seed, sample) % 2**31
            body = self._prompt(prompt or "") | fields | ({"seed": seed} if "seed" in self._fields else {})
            key = digest(owner, body, seed)
            if found := self._answers.get(key):
                return found
            for _ in range(_TRIES):
                if (found := self._asked(body, sampling.max_new_tokens))[1] != _FAILED:
                    self._answers.put({key: found})
                    return found
            return "", CUT_SHORT

        tasks = [(request, sample) for request in requests for sample in range(sampling.samples)]
        with progress(self.title, len(tasks)) as advance:
            replies = self._endpoint.each(reply, tasks, advance)
        self.endings.update(ending for _, ending in replies)
        flat = [
            Continuation(text, has_ended=how == WHOLE) if how in (WHOLE, AT_LIMIT) else None for text, how in replies
        ]
        return [flat[start : start + sampling.samples] for start in range(0, len(flat), sampling.samples)]

    def _prompt(self, prompt: PromptText) -> Body:
        return Conversation.of(prompt).as_json() if self.chat else {"prompt": full_text(prompt)}

    def _asked(self, body: Body, limit: int) -> tuple[str, str]:
        try:
            return self._endpoint.post(self._path, body, lambda answer: self._read(answer, limit))
        except Refused as error:
            if not error.is_blocked:
                raise
            return "", BLOCKED

    def _read(self, answer: Any, limit: int) -> tuple[str, str]:
        """The text, and how it ended."""
        if not answer["choices"]:
            return "", BLOCKED
        choice = answer["choices"][0]
        reason = (choice.get("finish_reason") or "").lower()
        if reason in FILTERED:
            return "", BLOCKED
        text = _said(choice["message"]) if self.chat else choice["text"]
        if reason not in (*_ENDED, "length") or not (reason or text):
            return "", _FAILED
        if text is None:
            return "", CUT_SHORT
        text = text.encode(errors="replace").decode()  # a limit may fall inside a pair of surrogates
        if reason in _ENDED:
            return text, WHOLE
        # Some servers leave the last token out of their count.
        is_at_limit = ((answer.get("usage") or {}).get("completion_tokens") or limit) >= limit - 1
        return (text, AT_LIMIT) if is_at_limit and (text or not self.chat) else ("", CUT_SHORT)


def _said(message: Body) -> str | None:
    """Less any thinking. None where it said nothing at all, or never got past its thoughts."""
    calls = "\n".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    has_thought = content or message.get("reasoning_content") or message.get("reasoning")
    said = without_thinking(content or "") or message.get("refusal") or calls
    return said or (None if has_thought or content is None else "")
