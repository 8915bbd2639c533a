"""Images in prompts. They travel as token ids, like the rest of a prompt.

The vision tower is never trained, so an image is always the same run of embeddings. Each of them gets an id far above
the vocabulary, and a hook puts the embedding in that id's place. An image's first id, its key, is made from its hash.
"""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from transformers import AutoProcessor

from detox.data.attachments import image_address, image_bytes
from detox.data.conversations import Conversation
from detox.data.media.images import open_frames
from detox.models.architectures import IMAGE_ARCHITECTURES
from detox.models.hub import load_pretrained
from detox.runtime.errors import InputError, first_line_of

FIRST_IMAGE_TOKEN = 2**61
_IDS_PER_IMAGE = 2**20
_MAX_CACHED_BYTES = 2**31  # of embeddings, on the host

_addresses_by_key: dict[int, str] = {}


def register_images(conversation: Conversation) -> list[int]:
    """Return the key of each of the conversation's images, and remember where to read the image again."""
    keys = []
    for turn in conversation.turns:
        for attachment in turn.attachments:
            address = image_address(attachment)
            image_hash = hashlib.sha256(image_bytes(address)).digest()
            key = FIRST_IMAGE_TOKEN + int.from_bytes(image_hash[:5]) * _IDS_PER_IMAGE
            _addresses_by_key[key] = address
            keys.append(key)
    return keys


class _StopForwardError(Exception):
    """Ends a forward pass once the language model has been given its embeddings."""


class ImageEncoder:
    """Turns one model's images into ids, and ids into embeddings. Copies of the model share it, and its caches."""

    def __init__(self, model: Any, source: str) -> None:
        self._source = source
        self._architecture = model.config.model_type
        self._tokens_by_prompt: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self._length_by_key: dict[int, int] = {}
        self._embeddings_by_key: OrderedDict[int, torch.Tensor] = OrderedDict()  # the last used comes last
        if self._architecture in IMAGE_ARCHITECTURES:
            self._placeholder = model.config.image_token_id
            self._frozen_model = weakref.ref(model.base_model)
            model.base_model.register_forward_pre_hook(self._insert_embeddings, with_kwargs=True)

    def __deepcopy__(self, memo: Any) -> "ImageEncoder":
        return self

    def encode(self, rendered: str, keys: Sequence[int]) -> list[int]:
        """Return the tokens of a text in which the chat template has marked where these images go."""
        if self._architecture not in IMAGE_ARCHITECTURES:
            raise InputError(
                f"images are read only by these architectures: {', '.join(IMAGE_ARCHITECTURES)}. Remove it."
            )
        prompt = (rendered, tuple(keys))
        if prompt not in self._tokens_by_prompt:
            self._tokens_by_prompt[prompt] = self._tokenize(rendered, keys)
        return self._tokens_by_prompt[prompt]

    def _tokenize(self, rendered: str, keys: Sequence[int]) -> list[int]:
        tokens = self._process(rendered, keys)["input_ids"][0].tolist()
        for key in set(keys) - self._length_by_key.keys():
            single_image_tokens = tokens if len(keys) == 1 else self._process_image(key)["input_ids"][0].tolist()
            self._length_by_key[key] = single_image_tokens.count(self._placeholder)
        image_ids = [key + offset for key in keys for offset in range(self._length_by_key[key])]
        if not image_ids or tokens.count(self._placeholder) != len(image_ids):
            raise InputError(f"the chat template of {self._source} leaves out an image. Put it in a user's turn.")
        remaining_ids = iter(image_ids)
        return [next(remaining_ids) if token == self._placeholder else token for token in tokens]

    @cached_property
    def _processor(self) -> Any:
        return load_pretrained(AutoProcessor, self._source)

    def _process(self, text: str, keys: Sequence[int]) -> Any:
        return self.model_inputs(text, [_addresses_by_key[key] for key in keys])

    def model_inputs(self, text: str, addresses: Sequence[str]) -> Any:
        """Return what the model's own processor makes of a text with these images."""
        images = [open_frames(address)[0].convert("RGB") for address in addresses]
        try:
            return self._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise InputError(f"the processor of {self._source} refuses the images: {first_line_of(error)}.") from None

    def _process_image(self, key: int) -> Any:
        """Return the model's inputs for one image with no text."""
        marker = self._processor.boi_token if self._architecture == "gemma3" else str(self._processor.image_token)
        return self._process(marker, [key])

    def _insert_embeddings(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Replace the model's input ids by embeddings if there are images among them. This is a forward pre-hook."""
        ids = kwargs.get("input_ids")
        if ids is None or not _addresses_by_key:
            return None
        is_image = ids >= FIRST_IMAGE_TOKEN
        if not is_image.any():
            return None

        text_embeddings = model.get_input_embeddings()(ids.masked_fill(is_image, 0))
        offsets = ids[is_image] % _IDS_PER_IMAGE
        keys = ids[is_image] - offsets
        image_embeddings = text_embeddings.new_empty(len(keys), text_embeddings.shape[-1])
        for key in keys.unique().tolist():
            of_this_image = keys == key
            image_embeddings[of_this_image] = self._embeddings_of(model, key).to(image_embeddings)[
                offsets[of_this_image]
            ]

        embeddings = text_embeddings.masked_scatter(is_image[..., None], image_embeddings)
        changes = {"input_ids": None, "inputs_embeds": embeddings}
        if self._architecture == "gemma3":  # within an image, its attention goes both ways
            changes["token_type_ids"] = is_image.long()
        return args, kwargs | changes

    def _embeddings_of(self, model: Any, key: int) -> torch.Tensor:
        """Return an image's embeddings, from the cache if they are still there."""
        cache = self._embeddings_by_key
        if key not in cache:
            # Under FSDP, one process cannot run the trained model by itself.
            cache[key] = self._embed(self._frozen_model() or model, key)
            while len(cache) > 1 and sum(embeddings.nbytes for embeddings in cache.values()) > _MAX_CACHED_BYTES:
                cache.popitem(last=False)
        cache.move_to_end(key)
        return cache[key]

    @torch.no_grad()
    def _embed(self, model: Any, key: int) -> torch.Tensor:
        """Run the model on one image, as far as the embeddings that its language model is given."""
        inputs = self._process_image(key).to(model.device, model.dtype)
        captured = []

        def capture(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
            captured.append(kwargs["inputs_embeds"][inputs["input_ids"] == self._placeholder].cpu())
            raise _StopForwardError

        with model.get_decoder().register_forward_pre_hook(capture, with_kwargs=True), suppress(_StopForwardError):
            model(**inputs)
        return captured[0]
