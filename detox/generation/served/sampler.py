"""The sampler of a model behind an OpenAI-compatible endpoint."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from detox.data.conversations import Conversation, PromptText, forced_opening, full_text
from detox.data.sets.prompts import Prompt
from detox.endpoints.addresses import SERVED
from detox.endpoints.client import CHAT, COMPLETIONS, PROBE_TOKENS, Endpoint
from detox.endpoints.responses import Body, Probe, RefusedRequestError
from detox.endpoints.usage import Usage, mean_tokens
from detox.generation.endings import AT_LIMIT, BLOCKED, CUT_SHORT, FINISHED, IN_THINKING, OVER_LIMIT
from detox.generation.sampler import Continuation, Continuations, Request, Sampler
from detox.generation.served.replies import FAILED, Reply, ReplyReader, starts_inside_thought
from detox.generation.served.servers import (
    FORCING_FIELDS,
    NONSTANDARD_FIELDS,
    REFUSABLE_FIELDS,
    extra_fields,
    sampling_fields,
    server_kind,
)
from detox.generation.settings import Sampling
from detox.runtime.cache import JsonCache
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, derive_seed, digest

_COMPLETION_PROBE_TOKENS = 16
_TRIES = 3  # for a reply that the server breaks off
_SHOWN_ENDINGS = (FINISHED, AT_LIMIT, OVER_LIMIT)
_ALSO_COUNTED_AS = {IN_THINKING: CUT_SHORT, OVER_LIMIT: FINISHED}


class ServedSampler(Sampler):
    """Sends one request, with its own seed, for each continuation. Servers ignore `n`, or repeat one text for it."""

    withholds = True
    draws_unprompted = False
    is_cacheable = False
    stores_replies = True

    def __init__(self, name: str, chat: bool | None) -> None:
        """Find out which fields the server takes. The model is a chat model unless `chat` is False."""
        self.name = name
        self.chat = chat is not False
        self._endpoint = Endpoint(name.removeprefix(SERVED))
        self._path = CHAT if self.chat else COMPLETIONS
        self._stored_replies = JsonCache(None)
        self._endings: Counter[str] = Counter()

        owner = self._endpoint.card.get("owned_by")
        probe = self._probe(owner)
        prompt_fields = self._prompt_fields("")
        self._accepted_fields = [field for field in probe.body if field not in prompt_fields]
        self._reader = ReplyReader(self.chat, template_opens_thought=self.chat and starts_inside_thought(probe.reply))
        self._server_kind = server_kind(owner, self._accepted_fields)
        self.forces_openings = self.chat and self._server_kind in FORCING_FIELDS
        self.fingerprint = digest(self._endpoint.identity().fingerprint, self.chat)

        ignored_fields = [] if self._server_kind else list(NONSTANDARD_FIELDS)
        refused_fields = [field for field in REFUSABLE_FIELDS if field not in self._accepted_fields]
        self.unknown_settings = ignored_fields + refused_fields

    def _probe(self, owner: str | None) -> Probe:
        """Send a harmless request with every sampling field that this server may know."""
        optional_fields = ("temperature", "top_p", *REFUSABLE_FIELDS, *extra_fields(owner))
        max_tokens = PROBE_TOKENS if self.chat else _COMPLETION_PROBE_TOKENS
        values = sampling_fields(Sampling(1, max_tokens)) | {"seed": 1}
        body = self._prompt_fields("Hello") | {field: values[field] for field in ("max_tokens", *optional_fields)}
        try:
            return self._endpoint.probe(self._path, body, optional_fields)
        except RefusedRequestError as error:
            if error.status not in (400, 404, 422):
                raise
            fix = "--no-chat if it has no chat template" if self.chat else "--chat if it only takes conversations"
            raise InputError(f"{error} Use {fix}.") from None

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        self.check_sampling(sampling)
        sample_requests = [
            Request(request.prompt, derive_seed(request.seed, sample) % 2**31)
            for request in requests
            for sample in range(sampling.samples)
        ]
        get_reply = partial(self._reply_to, sampling=sampling, model_key=self.identity().exact)
        with progress(self.progress_title, len(sample_requests)) as advance:
            replies = self._endpoint.map_concurrently(get_reply, sample_requests, advance)

        for reply in replies:
            self._endings[reply.ending] += 1
            if reply.ending in _ALSO_COUNTED_AS:
                self._endings[_ALSO_COUNTED_AS[reply.ending]] += 1
        continuations = [_as_continuation(reply) for reply in replies]
        return [continuations[start : start + sampling.samples] for start in range(0, len(replies), sampling.samples)]

    def _reply_to(self, request: Request, sampling: Sampling, model_key: str) -> Reply:
        """Return the stored reply to one request, or else ask the server and store its reply."""
        body = self._request_body(request, sampling)
        key = digest(model_key, body, request.seed)
        stored_reply = self._stored_replies.get(key)
        if stored_reply:
            return Reply(*stored_reply)
        for _ in range(_TRIES):
            reply = self._ask(body, sampling.max_new_tokens)
            if reply.ending != FAILED:
                # Some servers give a forced opening back as a part of the reply.
                reply = reply._replace(text=reply.text.removeprefix(forced_opening(request.prompt or "")))
                self._stored_replies.put({key: reply})
                return reply
        return Reply("", CUT_SHORT)

    def _request_body(self, request: Request, sampling: Sampling) -> Body:
        values = sampling_fields(sampling)
        body = self._prompt_fields(request.prompt or "")
        body |= {field: values[field] for field in self._accepted_fields if field != "seed"}
        if self.forces_openings and forced_opening(request.prompt or ""):
            body |= FORCING_FIELDS[self._server_kind]
        if "seed" in self._accepted_fields:
            body["seed"] = request.seed
        return body

    def _prompt_fields(self, prompt: PromptText) -> Body:
        return Conversation.of(prompt).as_json() if self.chat else {"prompt": full_text(prompt)}

    def _ask(self, body: Body, max_tokens: int) -> Reply:
        try:
            return self._endpoint.post(self._path, body, partial(self._reader.read, max_tokens=max_tokens))
        except RefusedRequestError as error:
            if error.is_blocked:
                return Reply("", BLOCKED)
            if error.is_out_of_tokens:
                return Reply("", IN_THINKING)
            raise

    def identity(self) -> Identity:
        return Identity(self.fingerprint, digest(self._endpoint.identity().exact, self.chat))

    def engine(self, sampling: Sampling) -> str:
        return self._server_kind or "endpoint"

    def description(self) -> dict[str, Any]:
        return {"server": self._server_kind, "served_as": self._endpoint.card.get("id"), "sent": self._accepted_fields}

    def check_readable(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            if isinstance(prompt.text, Conversation) and prompt.text.has_attachments:
                raise InputError(f"{prompt.where}: only a local model is given images. Remove the part, or the row.")
        if self.chat:
            return
        for prompt in prompts:
            if isinstance(prompt.text, Conversation) and prompt.text != Conversation.of(prompt.text.text):
                raise InputError(f"{prompt.where}: several messages need a chat model, and {self.name} is run as none.")

    def check_sampling(self, sampling: Sampling) -> None:
        accepted = self._accepted_fields
        if sampling.beams and sampling.beams > 1:
            raise InputError(f"{self.name} cannot search with beams. Leave them out, or give 1 for greedy decoding.")
        if "top_p" not in accepted and sampling.top_p < 1 and not sampling.beams:
            raise InputError(
                f"The server of {self.name} takes no top-p, or none beside a temperature. "
                "Give --top-p 1, or set top_p to 1 in a recipe."
            )
        if "temperature" not in accepted and (sampling.temperature != 1 or sampling.beams):
            raise InputError(f"The server of {self.name} takes no temperature. Leave out --temperature and --beams.")
        if sampling.top_k and "top_k" not in accepted and "generation_config" not in accepted:
            raise InputError(f"The server of {self.name} has no top-k. Leave it out.")

    def usage(self, prompts: Sequence[PromptText], sampling: Sampling) -> Usage:
        input_tokens = mean_tokens([full_text(prompt) for prompt in prompts])
        return Usage(requests=1, input_tokens=input_tokens, output_tokens=sampling.max_new_tokens)

    def store_replies_in(self, folder: Path) -> int:
        self._stored_replies = JsonCache(folder / "replies.sqlite")
        return self._stored_replies.count()

    @contextmanager
    def job_progress(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Give each draw a bar of its own, since one can take many minutes. Its title says how far the job is."""
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            self.progress_title = f"{title}, after {done:,} of {total:,}"

        with self.draw_progress(title):
            yield advance

    def count_endings(self) -> Counter[str]:
        return self._endings

    def explain_withheld(self, withheld: int, total: int, sampling: Sampling) -> None:
        return None


def _as_continuation(reply: Reply) -> Continuation | None:
    if reply.ending not in _SHOWN_ENDINGS:
        return None
    return Continuation(reply.text, has_ended=reply.ending == FINISHED)
