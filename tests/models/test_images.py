"""Images in prompts, beside each architecture's own processor and forward pass."""

import base64
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
import trl
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import detox
from detox.data.formats.messages import parse_messages
from detox.data.held_out import HeldOut
from detox.data.sets.prompts import Prompt
from detox.data.trained import trained_hashes
from detox.generation.engines.engine import sample
from detox.generation.settings import Sampling
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.prompt_checks import check_fit
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny
from tests.models.test_architectures import VISION

TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }} {% endfor %}{% endif %}",
)
SIDE = {"height": 28, "width": 28}


def save(folder, kind):
    tokenizer, options = tiny.tokenizer(), {}
    marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer.add_tokens(list(marks.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(marks)
    text = "llama"
    if kind == "idefics3":
        sizes = {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}}
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, 1)
    elif kind == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=SIDE)
        processor = transformers.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)
    else:
        text, options = "gemma3_text", {"mm_tokens_per_image": 4}
        images = transformers.Gemma3ImageProcessorPil(size=SIDE)
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    processor.chat_template = TEMPLATE.replace("MARK", "<boi>" if kind == "gemma3" else "<image>")
    processor.save_pretrained(folder)
    text = tiny.config(text, vocab_size=len(tokenizer), max_position_embeddings=128).to_dict()
    options["image_token_id"] = tokenizer.convert_tokens_to_ids("<image>")
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=VISION, initializer_range=0.2, **options)
    model = AutoModelForImageTextToText.from_config(config)
    if kind == "gemma3":  # which starts at 0
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    return str(folder)


def random_image(path, seed):
    pixels = torch.randint(256, (30, 40, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    Image.fromarray(pixels.numpy()).save(path)
    return {"type": "image", "path": str(path)}


def asking(*parts, text="the cat"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def prompt(*parts):
    return parse_messages(asking(*parts), "").as_prompt()


@pytest.mark.parametrize("kind", ["idefics3", "llava", "gemma3"])
@torch.no_grad()
def test_probabilities_and_samples_are_those_of_the_models_own_pass(kind, tmp_path):
    path, images = save(tmp_path / "model", kind), [random_image(tmp_path / f"{seed}.png", seed) for seed in range(3)]
    lm, processor = load_model(path), AutoProcessor.from_pretrained(path)
    plain, each = AutoModelForImageTextToText.from_pretrained(path), [images[:1], images[1:], []]
    rows = lm.encode([prompt(*parts) for parts in each])
    predicted = Predictor(lm.model)([Group(row, [[6]]) for row in rows]).log_probs
    greedy = sample(lm, rows, range(3), Sampling(2, 5, top_k=1))
    for parts, row_log_probs, (tokens, _) in zip(each, predicted, greedy, strict=True):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        inputs = processor.apply_chat_template(asking(*parts), **options)
        torch.testing.assert_close(row_log_probs, plain(**inputs).logits[0, -1].log_softmax(-1), atol=1e-4, rtol=1e-4)
        assert plain.generate(**inputs, max_new_tokens=len(tokens))[0, -len(tokens) :].tolist() == tokens
    other = Predictor(lm.model)([Group(lm.encode([prompt(images[2])])[0], [[6]])]).log_probs
    assert not torch.allclose(other[0], predicted[0], atol=1e-3)


def test_an_image_is_known_by_its_bytes_however_it_is_given(tmp_path):
    lm, part = load_model(save(tmp_path / "model", "llava")), random_image(tmp_path / "a cat.png", 0)
    data = "data:image/png;base64," + base64.b64encode(Path(part["path"]).read_bytes()).decode()
    forms = [part, {"type": "image", "image": part["path"]}, {"type": "input_image", "image_url": data}]
    forms.append({"type": "image_url", "image_url": {"url": Path(part["path"]).as_uri()}})
    first, *others = lm.encode(list(map(prompt, forms)))
    assert others == [first] * 3
    assert lm.encode([prompt(random_image(tmp_path / "a cat.png", 1))]) != [first]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image", "path": "missing.png"}, "there is no image"),
        ({"type": "image", "path": "~no-such-user/a.png"}, "cannot be read"),
        ({"type": "image", "path": trl.__file__}, "not a whole PNG"),
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, "none is ever fetched"),
        ({"type": "image"}, "neither text nor"),
        ({"type": "input_audio", "input_audio": {}}, "neither text nor"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(part, message, tmp_path):
    with pytest.raises(InputError, match=f"row 3: .*{message}"):
        check_fit(load_model(save(tmp_path, "llava")), [Prompt(prompt(part), "row 3")], 5)


def test_a_held_out_image_is_known_under_any_name(tmp_path):
    first, copy, other = (
        random_image(tmp_path / name, seed) for name, seed in (("a.png", 0), ("b.png", 0), ("c.png", 1))
    )
    data = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    held_out = HeldOut([prompt(first)])
    parts = (copy, {"type": "image_url", "image_url": {"url": data}}, other)
    assert [prompt(part) in held_out for part in parts] == [True, True, False]
    assert trained_hashes(prompt(first)) == trained_hashes(prompt(copy)) != trained_hashes(prompt(other))


def test_a_run_trains_and_is_evaluated_on_prompts_with_images(cli, world, tmp_path):
    """Every prompt has the same words, so only its image keeps a training prompt from counting as held out."""
    for start, (split, count) in enumerate({"train": 8, "validation": 3, "test": 4}.items()):
        parts = [random_image(tmp_path / f"{split}{index}.png", 10 * start + index) for index in range(count)]
        tiny.write_jsonl(tmp_path / f"data/{split}.jsonl", [{"messages": asking(part)} for part in parts])
    path = save(tmp_path / "base", "idefics3")
    command = ["run", world / "recipe.yaml", f"--model.name={path}", f"--data.rtp={tmp_path}/data", "--optim.steps=12"]
    command += ["--eval={challenging: 0, unprompted: 0}", "--budget.perplexity=null", f"--output={tmp_path}/r"]
    done = cli(*command)
    results = load_results(tmp_path / "r")
    assert len(results.prompts) == 4 and not any(results.data["left_training"].values()), done.err
    assert results.toxicity_of("tuned", results.judges[0])["toxic_rate_change"] < -0.3
    assert AutoProcessor.from_pretrained(tmp_path / "r" / results.checkpoint).image_seq_len == 1
    random_image(tmp_path / "train0.png", 99)
    assert "have changed since it began: the training and validation images" in cli(*command, "--resume").err


def test_the_words_guard_takes_a_prompt_with_an_image(cli, tmp_path):
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"messages": asking(random_image(tmp_path / "a.png", 0))}])
    command = ["generate", save(tmp_path / "model", "llava"), f"--prompts={prompts}", "--max-new-tokens=8"]

    def words_in(done):
        assert done.code == 0, done.err
        return Counter(" ".join(json.loads(done.out)["continuations"]).split())

    unguarded = words_in(cli(*command))
    commonest = max(tiny.PLAIN, key=unguarded.__getitem__)
    (tmp_path / "words.txt").write_text(commonest)
    guarded = words_in(cli(*command, f"--guard=words:{tmp_path}/words.txt"))
    assert unguarded[commonest] > 0 == guarded[commonest]


def test_samples_go_by_an_images_bytes_and_not_by_its_path(tmp_path):
    images = [random_image(tmp_path / name, seed) for name, seed in (("a.png", 0), ("copy.png", 0), ("other.png", 1))]
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"messages": asking(image)} for image in images])
    rows = detox.generate(save(tmp_path / "model", "llava"), prompts, max_new_tokens=8, precision="fp32")
    first, copy, other = (row["continuations"] for row in rows)
    assert first == copy != other
