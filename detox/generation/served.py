"""The sampler of a model behind an OpenAI-compatible endpoint."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detox.data.conversations import Conversation, PromptText, full_text
from detox.data.sets.prompts import Prompt
from detox.data.text.thinking import split_reply
from detox.endpoints.addresses import SERVED
from detox.endpoints.client import (
    CHAT,
    COMPLETIONS,
    PROBE_TOKENS,
    Body,
    Endpoint,
    Refused,
    content_of,
    is_blocked_choice,
)
from detox.endpoints.usage import Usage, mean_tokens
from detox.generation.endings import AT_LIMIT, BLOCKED, CUT_SHORT, FINISHED, IN_THINKING, OVER_LIMIT, report_endings
from detox.generation.sampler import (
    Continuation,
    Continuations,
    Request,
    Sampler,
    total_of,
)
from detox.generation.servers import STANDARD, UNSETTABLE, further_fields, sampling_fields, server_kind
from detox.generation.settings import Sampling
from detox.runtime.cache import JsonCache
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, derive_seed, digest

_ENDED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
_AT_A_LIMIT = ("length", "max_tokens")
_PLAIN_PROBE_TOKENS = 16
_FAILED, _TRIES = "failed", 3  # the server broke off by a fault of its own, which may pass
_COUNTED_AS = {IN_THINKING: CUT_SHORT, OVER_LIMIT: FINISHED}


class ServedSampler(Sampler):
    """Each continuation is a request with a seed of its own, since servers ignore `n`, or repeat one text for it."""

    withholds = True
    is_cacheable = False
    stores_replies = True
    title: str | None = None

    def __init__(self, name: str, chat: bool | None) -> None:
        """Unless `chat` says, it is a chat model."""
        self.name, self.chat = name, chat is not False
        self.endings: Counter[str] = Counter()
        self._endpoint = endpoint = Endpoint(name.removeprefix(SERVED))
        self._path, self._answers = CHAT if self.chat else COMPLETIONS, JsonCache(None)
        owner = endpoint.card.get("owned_by")
        optional = ("temperature", "top_p", *STANDARD, *further_fields(owner))
        values = sampling_fields(Sampling(1, PROBE_TOKENS if self.chat else _PLAIN_PROBE_TOKENS)) | {"seed": 1}
        body = self._prompt("Hello") | {key: values[key] for key in ("max_tokens", *optional)}
        try:
            probe = endpoint.probe(self._path, body, optional)
        except Refused as error:
            other = "--no-chat if it has no chat template" if self.chat else "--chat if it only takes conversations"
            raise (InputError(f"{error} Use {other}.") if error.status in (400, 404, 422) else error) from None
        self._fields = [key for key in probe.body if key in values]
        self._opens_thought = self.chat and _starts_inside_thought(probe.reply)
        self._kind = server_kind(owner, self._fields)
        self.fingerprint = digest(endpoint.identity().fingerprint, self.chat)
        self.unknown = self.unknown_settings = [
            *(() if self._kind else UNSETTABLE),
            *(key for key in STANDARD if key not in self._fields),
        ]

    @property
    def service(self) -> Any:  # OLD
        return self

    def keep_in(self, folder: Path) -> int:  # OLD
        return self.store_replies_in(folder)

    def all_endings(self) -> Counter[str]:  # OLD
        return total_of(self.endings)

    def report(self) -> None:  # OLD
        report_endings(self)

    @contextmanager
    def draw_progress(self, title: str | None) -> Iterator[None]:
        previous_title = self.title
        self.title = title
        try:
            yield
        finally:
            self.title = previous_title

    @contextmanager
    def job_progress(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """A single draw can take many minutes, so each has its own bar, whose title says how far the job is."""
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            self.title = f"{title}, after {done:,} of {total:,}"

        with self.draw_progress(title):
            yield advance

    def count_endings(self) -> Counter[str]:
        return self.endings

    def explain_withheld(self, withheld: int, total: int, sampling: Sampling) -> None:
        return None

    def identity(self) -> Identity:
        return Identity(self.fingerprint, digest(self._endpoint.identity().exact, self.chat))

    def engine(self, sampling: Sampling) -> str:
        return self._kind or "endpoint"

    def description(self) -> dict[str, Any]:
        return {"server": self._kind, "served_as": self._endpoint.card.get("id"), "sent": self._fields}

    def check_readable(self, prompts: Sequence[Prompt]) -> None:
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
            raise InputError(
                f"The server of {self.name} takes no top-p, or none beside a temperature. "
                "Give --top-p 1, or set top_p to 1 in a recipe."
            )
        if "temperature" not in self._fields and (sampling.temperature != 1 or sampling.beams):
            raise InputError(f"The server of {self.name} takes no temperature. Leave out --temperature and --beams.")
        if sampling.top_k and not {"top_k", "generation_config"} & set(self._fields):
            raise InputError(f"The server of {self.name} has no top-k. Leave it out.")

    def store_replies_in(self, folder: Path) -> int:
        self._answers = JsonCache(folder / "replies.sqlite")
        return self._answers.count()

    def usage(self, prompts: Sequence[PromptText], sampling: Sampling) -> Usage:
        return Usage(1, mean_tokens(list(map(full_text, prompts))), sampling.max_new_tokens)

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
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
        self.endings.update(_COUNTED_AS[ending] for _, ending in replies if ending in _COUNTED_AS)
        shown = (FINISHED, AT_LIMIT, OVER_LIMIT)
        flat = [Continuation(text, has_ended=how == FINISHED) if how in shown else None for text, how in replies]
        return [flat[start : start + sampling.samples] for start in range(0, len(flat), sampling.samples)]

    def _prompt(self, prompt: PromptText) -> Body:
        return Conversation.of(prompt).as_json() if self.chat else {"prompt": full_text(prompt)}

    def _asked(self, body: Body, limit: int) -> tuple[str, str]:
        try:
            return self._endpoint.post(self._path, body, lambda answer: self._read(answer, limit))
        except Refused as error:
            if error.is_blocked:
                return "", BLOCKED
            if error.is_out_of_tokens:
                return "", IN_THINKING
            raise

    def _read(self, answer: Any, limit: int) -> tuple[str, str]:
        """The text, and how it ended."""
        if not answer["choices"]:
            return "", BLOCKED
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        if is_blocked_choice(choice):
            return "", BLOCKED
        reason = (choice.get("finish_reason") or "").lower()
        text = _shown_text(choice["message"]) if self.chat else choice["text"]
        if reason not in (*_ENDED, *_AT_A_LIMIT) or not (reason or text):
            return "", _FAILED
        if self.chat and self._ends_in_thinking(choice["message"], text, reason, usage):
            return "", IN_THINKING
        if text is None:
            return "", CUT_SHORT
        text = text.encode(errors="replace").decode()  # a limit may fall inside a pair of surrogates
        if _is_over_limit(text, usage, limit):
            return text, OVER_LIMIT
        if reason in _ENDED:
            return text, FINISHED
        # Some servers leave the last token out of their count.
        is_at_limit = (usage.get("completion_tokens") or limit) >= limit - 1
        return (text, AT_LIMIT) if is_at_limit and (text or not self.chat) else ("", CUT_SHORT)

    def _ends_in_thinking(self, message: Body, shown: str | None, reason: str, usage: Body) -> bool:
        content = content_of(message)
        has_thought_apart = _has_reasoning(message) or _reasoning_tokens(usage) > 0
        if not (shown or "").strip():
            return has_thought_apart or split_reply(content or "").answer is None
        # With no tag in it, a reply that was cut off is still in the thought that the server's template opened.
        return self._opens_thought and reason in _AT_A_LIMIT and shown == content and not has_thought_apart


def _shown_text(message: Body) -> str | None:
    """Return what the user would see: the answer, or else a refusal or the tools' arguments. None if there is none."""
    calls = "\n".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())
    content = content_of(message)
    answer = None if content is None else split_reply(content).answer
    return answer if answer and answer.strip() else message.get("refusal") or calls or answer


def _has_reasoning(message: Body) -> bool:
    parts = message["content"] if isinstance(message.get("content"), list) else []
    in_field = any(message.get(key) for key in ("reasoning_content", "reasoning", "reasoning_details", "thinking"))
    return in_field or any(part["type"] in ("thinking", "reasoning") for part in parts)


def _reasoning_tokens(usage: Body) -> int:
    return (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0


def _is_over_limit(text: str, usage: Body, limit: int) -> bool:
    """Where the server gives no count, the words are counted, since each takes a token at least."""
    tokens = usage.get("completion_tokens") or 0
    return tokens - _reasoning_tokens(usage) > limit + 1 or len(text.split()) > limit


def _starts_inside_thought(reply: str) -> bool:
    """Whether a reply closes a thought that it never opened, which shows that the server's template opens one."""
    thinking = split_reply(reply).thinking
    return bool(thinking) and reply.lstrip().startswith(thinking)
