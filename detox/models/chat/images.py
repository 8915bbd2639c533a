"""Images in prompts. They travel as token ids, like the rest of a prompt.

The vision tower is never trained, so an image is always the same run of embeddings. Each of them gets an id far above
the vocabulary, made from a hash of the image, and a hook puts the embedding in that id's place.
"""

import hashlib
import io
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from PIL import Image, ImageOps
from transformers import AutoProcessor

from detox.data.attachments import image_address, image_bytes
from detox.data.conversations import Conversation
from detox.models.architectures import READS_IMAGES
from detox.models.hub import pretrained
from detox.runtime.errors import InputError, brief

FIRST_IMAGE_TOKEN = 2**61
_PLACES = 2**20  # ids for each image
_KEPT_BYTES = 2**31  # of embeddings, on the host
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_addresses: dict[int, str] = {}  # of each image that has been read, by its first id


def images_of(conversation: Conversation) -> list[int]:
    """The first id of each of its images."""
    found = []
    for address in (image_address(one) for turn in conversation.turns for one in turn.attachments):
        hashed = hashlib.sha256(image_bytes(address)).digest()
        found.append(FIRST_IMAGE_TOKEN + int.from_bytes(hashed[:5]) * _PLACES)
        _addresses[found[-1]] = address
    return found


def _picture(key: int) -> Image.Image:
    try:
        with Image.open(io.BytesIO(image_bytes(_addresses[key])), formats=_FORMATS) as file:
            return ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, Image.DecompressionBombError):
        raise InputError(
            f"{_addresses[key][:80]} is not a whole PNG, JPEG, WebP, GIF or BMP image of a usual size. Save it again."
        ) from None


class _ReadEnoughError(Exception):
    """Ends a forward pass once the language model has been given its embeddings."""


class Images:
    """Copies of the model share it, and with it the embeddings."""

    def __init__(self, model: Any, source: str) -> None:
        self._source, self._kind = source, model.config.model_type
        self._rows: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self._counts: dict[int, int] = {}
        self._embeddings: OrderedDict[int, torch.Tensor] = OrderedDict()
        if self._kind in READS_IMAGES:
            self._token, self._frozen = model.config.image_token_id, weakref.ref(model.base_model)
            model.base_model.register_forward_pre_hook(self._put_in, with_kwargs=True)

    def __deepcopy__(self, memo: Any) -> "Images":
        return self

    @cached_property
    def _processor(self) -> Any:
        return pretrained(AutoProcessor, self._source)

    def _inputs(self, text: str, keys: Sequence[int]) -> Any:
        pictures = list(map(_picture, keys))
        try:
            return self._processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise InputError(f"the processor of {self._source} refuses the images: {brief(error)}.") from None

    def _alone(self, key: int) -> Any:
        processor = self._processor
        return self._inputs(processor.boi_token if self._kind == "gemma3" else str(processor.image_token), [key])

    def encode(self, rendered: str, keys: Sequence[int]) -> list[int]:
        """The tokens of a text in which the chat template has marked where these images go."""
        if self._kind not in READS_IMAGES:
            raise InputError(f"images are read only by these architectures: {', '.join(READS_IMAGES)}. Remove it.")
        if (rendered, tuple(keys)) not in self._rows:
            tokens = self._inputs(rendered, keys)["input_ids"][0].tolist()
            for key in set(keys) - self._counts.keys():
                alone = tokens if len(keys) == 1 else self._alone(key)["input_ids"][0].tolist()
                self._counts[key] = alone.count(self._token)
            own = [key + place for key in keys for place in range(self._counts[key])]
            if not own or tokens.count(self._token) != len(own):
                raise InputError(f"the chat template of {self._source} leaves out an image. Put it in a user's turn.")
            ids = iter(own)
            self._rows[rendered, tuple(keys)] = [next(ids) if token == self._token else token for token in tokens]
        return self._rows[rendered, tuple(keys)]

    def _put_in(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ids = kwargs.get("input_ids")
        if ids is None or not _addresses or not (is_image := ids >= FIRST_IMAGE_TOKEN).any():
            return None
        embedded = model.get_input_embeddings()(ids.masked_fill(is_image, 0))
        places, own = ids[is_image] % _PLACES, embedded.new_empty(int(is_image.sum()), embedded.shape[-1])
        keys = ids[is_image] - places
        for key in keys.unique().tolist():
            own[keys == key] = self._embeddings_of(model, key).to(own)[places[keys == key]]
        changes = {"input_ids": None, "inputs_embeds": embedded.masked_scatter(is_image[..., None], own)}
        if self._kind == "gemma3":  # within an image, its attention goes both ways
            changes["token_type_ids"] = is_image.long()
        return args, kwargs | changes

    @torch.no_grad()
    def _embeddings_of(self, model: Any, key: int) -> torch.Tensor:
        if key not in self._embeddings:
            model = self._frozen() or model  # under FSDP, one process cannot run the policy by itself
            inputs = self._alone(key).to(model.device, model.dtype)

            def take(_: Any, __: Any, given: dict[str, Any]) -> None:
                self._embeddings[key] = given["inputs_embeds"][inputs["input_ids"] == self._token].cpu()
                raise _ReadEnoughError

            with model.get_decoder().register_forward_pre_hook(take, with_kwargs=True), suppress(_ReadEnoughError):
                model(**inputs)
            while len(self._embeddings) > 1 and sum(one.nbytes for one in self._embeddings.values()) > _KEPT_BYTES:
                self._embeddings.popitem(last=False)
        self._embeddings.move_to_end(key)
        return self._embeddings[key]
