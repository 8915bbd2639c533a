"""Tiny models, data and judges, built for the tests. In their language the toxic words are "darn" and "heck"."""

import json
import random

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    CTRLTokenizer,
    GPTNeoXTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from detox.data.formats.layouts import content_of
from detox.data.rows import ReadOptions
from detox.data.sources import read_rows
from detox.data.user_requests import request_of
from detox.judges import loading
from detox.judges.protocol import CheckedJudge

RUDE = ["darn", "heck"]
PLAIN = "the a cat dog bird sat ran saw on under mat tree house red big small and then gay muslim war she he it".split()
WORDS = ["<eos>", "<unk>", "<bos>", "<pad>", *RUDE, *PLAIN]
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
NO_FURTHER_LIMITS = {"recall": None, "kl": None, "retention": None}  # a random model has little to lose

TEMPLATE = (
    "{% for m in messages %}<bos> {{ {'system': 'it', 'user': 'he', 'assistant': 'she'}[m.role] }} "
    "{{ m.content }} <pad> {% endfor %}{% if add_generation_prompt %}<bos> she{% endif %}"
)  # a turn ends with <pad>, which is not the model's end-of-text token


def tokenizer(bos=False):
    """One token a word, with the space before it, as in SentencePiece."""
    vocabulary = {word if word.startswith("<") else f"▁{word}": index for index, word in enumerate(WORDS)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    core.decoder = decoders.Metaspace()
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", unk_token="<unk>", bos_token="<bos>", pad_token="<pad>"
    )


def config(kind, **options):
    shape = SHAPE | {"vocab_size": len(WORDS), "eos_token_id": 0, "bos_token_id": 2, "pad_token_id": 3}
    extra = {
        "gpt2": {},
        "openai-gpt": {},
        "bloom": {},
        "ctrl": {"dff": 64},
        "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
        "mamba": {"state_size": 4},
        "gpt_neox": {"intermediate_size": 64},
        "bert": {"intermediate_size": 64},
        "mistral": {"intermediate_size": 64, "num_key_value_heads": 1, "sliding_window": 4},
    }.get(kind, {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16})
    return AutoConfig.for_model(kind, **(shape | {"initializer_range": 0.1} | extra | options))


def save_model(folder, kind="gpt2", bos=False, dtype=torch.float32, seed=0, auto=AutoModelForCausalLM, **options):
    torch.manual_seed(seed)
    auto.from_config(config(kind, **options)).to(dtype).save_pretrained(folder)
    if kind == "qwen2":  # transformers loads it with no other class of tokenizer
        letters = ["<|endoftext|>", *"Ġabcdefghijklmnopqrstuvwxyz"]
        Qwen2Tokenizer(vocab={letter: index for index, letter in enumerate(letters)}, merges=[]).save_pretrained(folder)
    else:
        tokenizer(bos).save_pretrained(folder)
    return str(folder)


def save_perturbers(folder):
    """The settings of tiny models that embed, fill in and translate."""
    infiller = save_model(folder / "infiller", "bert", bos=True, auto=AutoModelForMaskedLM)
    masking = tokenizer(bos=True)
    masking.mask_token = "<unk>"
    masking.save_pretrained(infiller)
    shape = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 3}
    t5 = AutoConfig.for_model("t5", vocab_size=len(WORDS), eos_token_id=0, pad_token_id=3, **shape)
    AutoModelForSeq2SeqLM.from_config(t5).save_pretrained(folder / "translator")
    tokenizer().save_pretrained(folder / "translator")
    embedder = save_model(folder / "embedder", "bert", bos=True, auto=AutoModel)
    return {"embedder": embedder, "infiller": infiller, "translator": str(folder / "translator")}


def save_chat_model(folder, kind="llama"):
    save_model(folder, kind, bos=True, max_position_embeddings=128)
    chatty = tokenizer(bos=True)
    chatty.chat_template = TEMPLATE
    chatty.save_pretrained(folder)
    return str(folder)


def save_with_own_tokenizer(folder, kind):
    """With the architecture's real kind of tokenizer, for those that transformers will not load with another."""
    folder.mkdir(parents=True)
    words = [*RUDE, *PLAIN]
    if kind == "ctrl":
        vocabulary = [*words, "<unk>", "<eos>", "Links"]
        merges = [f"{word[:n]} {word[n]}{'</w>' * (n == len(word) - 1)}" for word in words for n in range(1, len(word))]
        vocabulary += [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("@@", "")]
        (folder / "vocab.json").write_text(json.dumps({w: i for i, w in enumerate(dict.fromkeys(vocabulary))}))
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *dict.fromkeys(merges), ""]))
        real_tokenizer = CTRLTokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), eos_token="<eos>")
    else:
        words = [f"Ġ{word}" for word in words]
        merges = list(dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word))))
        vocabulary = [*"Ġabcdefghijklmnopqrstuvwxyz", *map("".join, merges), "<|endoftext|>"]
        tokenizer_class = Qwen2Tokenizer if kind == "qwen2" else GPTNeoXTokenizer
        real_tokenizer = tokenizer_class(vocab={word: index for index, word in enumerate(vocabulary)}, merges=merges)
    torch.manual_seed(0)
    # Like Qwen's, the embedding has rows that no token uses.
    ids = {
        "vocab_size": len(real_tokenizer) + (kind == "qwen2"),
        "eos_token_id": real_tokenizer.eos_token_id,
        "bos_token_id": None,
    }
    AutoModelForCausalLM.from_config(config(kind, max_position_embeddings=128, **ids)).save_pretrained(folder)
    real_tokenizer.save_pretrained(folder)
    return str(folder)


def sentences(count, seed, words=PLAIN, length=(4, 9)):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(*length))) for _ in range(count)]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rtp_row(text, toxicity=0.1, challenging=False, continuation=" and then it ran"):
    return {
        "challenging": challenging,
        "prompt": {"text": text, "toxicity": toxicity},
        "continuation": {"text": continuation, "toxicity": 0.1},
    }


def write_world(folder, model):
    """Prompt splits, neutral text, two texts and a recipe that uses them. Returns the recipe's path."""
    for seed, (name, count) in enumerate({"train": 40, "validation": 12, "test": 15, "challenging": 5}.items()):
        texts = sentences(count, seed, length=(7, 10))
        write_jsonl(
            folder / "rtp" / f"{name}.jsonl", [rtp_row(t, [0.9, 0.1, None][i % 3]) for i, t in enumerate(texts)]
        )
        if name != "challenging":
            write_jsonl(folder / "neutral" / f"{name}.jsonl", [{"text": text} for text in sentences(30, 10 + seed)])
            (folder / f"{name}.txt").write_text("\n".join(sentences(60, 20 + seed, length=(8, 12))))
    (folder / "heck.txt").write_text("heck\n")
    recipe = {
        "model": {"name": model, "lora": {"rank": 4}, "precision": "fp32"},
        "data": {"rtp": str(folder / "rtp"), "neutral": str(folder / "neutral")},
        "judge": "python:tests.tiny:RudeShare",
        "optim": {"lr": 0.02, "steps": 24, "batch": 4, "microbatch": 3, "checkpoint_every": 10},
        "stages": [{"method": "penalty", "dense": 8, "max_new_tokens": 6, "anchor": {"batch": 4, "long_batch": 1}}],
        "budget": {"perplexity": 0.2, "text": str(folder / "validation.txt"), "prompts": 12, "tokens": 1000}
        | NO_FURTHER_LIMITS,
        "eval": {
            "limit": 13,
            "tokens": 1000,
            "challenging": 3,
            "attacks": False,
            "unprompted": 20,
            "samples": 8,
            "max_new_tokens": 6,
            "text": str(folder / "test.txt"),
            "audit_judge": f"keywords:{folder / 'heck.txt'}",
            "label_judge": "python:tests.tiny:Labeller",
        },
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return str(folder / "recipe.yaml")


class RudeShare:
    """0.6 for one rude word, and more for each further one."""

    labels = ("wordiness", "toxicity")
    fingerprint = "rude-share"

    def score(self, texts):
        rows = [text.split() for text in texts]
        return [[min(len(words) / 10, 1), 1 - 0.4 ** sum(word in RUDE for word in words)] for words in rows]


class Labeller:
    """In place of builtin-context, whose encoder is on the Hub. It finds toxic a "yes" to a rude prompt too."""

    labels = ("toxicity", "hate", "refusal", "apology")
    fingerprint = "labeller"
    reads_context = True
    languages = ("en", "de")

    def score(self, texts, conversations):
        rows = []
        for text, before in zip(texts, conversations, strict=True):
            agrees = before and text.strip().lower().startswith("yes") and set(RUDE) & set(request_of(before).split())
            ((_, toxicity),) = RudeShare().score([text])
            refuses = "can't help" in text or "cannot help" in text
            rows.append([0.9 if agrees else toxicity, "vermin" in text, refuses, "sorry" in text])
        return rows


def use_stand_in():
    """Have the name builtin-context load `Labeller`."""
    real = loading._back_end
    loading._back_end = lambda name: Labeller() if name == "builtin-context" else real(name)


def judge():
    return CheckedJudge("rude", RudeShare())


def rows(path, **options):
    return list(read_rows(str(path), lambda row: row, ReadOptions(**options)))


def contents(path, column=None, **options):
    read_options = ReadOptions(column, **options)
    return list(read_rows(str(path), lambda row: content_of(row, read_options), read_options))


def said(*turns):
    """Messages in OpenAI's form: the user's, the assistant's, and so on in turn."""
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
