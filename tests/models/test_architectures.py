"""Experts, vision towers and stacked adapters, from training to an export that is the base's folder."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import IncompleteSnapshotError
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Qwen2Tokenizer

from detox.data.conversations import Conversation
from detox.data.sets.prompts import Prompt
from detox.generation.guards.prefix import PrefixedSampler
from detox.generation.local import LocalSampler
from detox.models.export.folder import BaseFolder
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.settings import LoraSettings
from detox.models.weights.update import Update
from detox.runtime.errors import InputError
from tests import tiny

IDS = torch.tensor([[2, 7, 9, 11, 8, 6]])
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION |= {"image_size": 28, "patch_size": 14}
PROJECTOR = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
SIZES = {
    "llama": {},
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 4},
    "qwen3_next": EXPERTS | LINEAR | {"shared_expert_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {}, VISION),
    "mistral3": ("mistral", {}, VISION | {"model_type": "pixtral"}),
    "llama4": ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 16}, VISION | PROJECTOR),
    "idefics3": ("llama", {}, VISION),
    "qwen3_5": ("qwen3_5_text", LINEAR, {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}),
}


def save_base(folder, kind, **saving):
    torch.manual_seed(0)
    if kind in SIZES:
        auto, config = AutoModelForCausalLM, tiny.config(kind, **SIZES[kind])
    else:
        text, options, vision = MULTIMODAL[kind]
        text = tiny.config(text, **options).to_dict()
        auto, config = AutoModelForImageTextToText, AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    auto.from_config(config).save_pretrained(folder, **saving)
    letters = Qwen2Tokenizer(
        vocab={letter: place for place, letter in enumerate(["<|endoftext|>", *"Ġact"])}, merges=[]
    )
    (letters if kind == "qwen3_5" else tiny.tokenizer()).save_pretrained(folder)
    return auto


def trained(name, lora=LoraSettings(rank=2), **options):  # noqa: B008
    """After one step, in which every weight that is trained must have had a gradient."""
    update = Update(load_model(str(name)), lora, torch.float32, 0, **options)
    Predictor(update.policy)([Group([2], [IDS[0, 1:].tolist()])]).chosen.sum().backward()
    with torch.no_grad():
        for key, weight in update.trained().items():
            weight += 0 if "new_tokens" in key else 0.02 * weight.grad.sign()
    return update


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def tensors(folder):
    return {
        (file.name, key): weight for file in folder.glob("*.safetensors") for key, weight in load_file(file).items()
    }


@pytest.mark.parametrize("lora", [LoraSettings(rank=2), None], ids=["lora", "full"])
@pytest.mark.parametrize("kind", [*SIZES, *MULTIMODAL])
def test_an_export_is_the_bases_folder_with_new_weights(kind, lora, tmp_path):
    base, export = tmp_path / "base", tmp_path / "export"
    auto = save_base(base, kind, max_shard_size="30KB")
    for name in ("tokenizer.model", "preprocessor_config.json", "optimizer.pt"):
        (base / name).write_text("{}")
    update = trained(base, lora)
    update.export(export)

    assert {path.name for path in export.iterdir()} == {path.name for path in base.iterdir()} - {"optimizer.pt"}
    copied = [path.name for path in export.iterdir() if "safetensors" not in path.name]
    assert all((export / name).read_bytes() == (base / name).read_bytes() for name in copied)
    before, after = tensors(base), tensors(export)
    assert before.keys() == after.keys()
    changed = [key for (file, key), weight in after.items() if not weight.equal(before[file, key])]
    frozen = ("vision", "visual", "projector", "connector", *([".experts.", "router", ".gate."] if lora else []))
    assert changed and not [key for key in changed if any(part in key for part in frozen)]
    assert not torch.allclose(logits(update.policy), logits(auto.from_pretrained(base)), atol=1e-2)
    torch.testing.assert_close(logits(auto.from_pretrained(export)), logits(update.policy), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_attribute_tokens_change_only_their_own_keys(kind, tmp_path):
    base, export = tmp_path / "base", tmp_path / "export"
    save_base(base, kind)
    config = json.loads((base / "config.json").read_text())
    if kind == "llama":  # as transformers 4 wrote it, and reads it
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"] / 2
    (base / "config.json").write_text(json.dumps(config))
    (base / "generation_config.json").write_text('{"temperature": 0.6}')
    trained(base, tokens=["<clean>", "<rude>"]).export(export, with_tokens=True)
    written, count = json.loads((export / "config.json").read_text()), len(load_model(str(base)).tokenizer)
    assert written.get("rope_theta") == config.get("rope_theta") and "rope_parameters" not in written
    generation = json.loads((export / "generation_config.json").read_text())
    assert generation == {"temperature": 0.6, "suppress_tokens": [count, count + 1]}
    assert load_model(str(export)).attributes == [count, count + 1]


def test_a_base_that_names_its_tensors_otherwise_keeps_its_config(tmp_path):
    base = Path(tiny.save_model(tmp_path / "base"))
    weights = {
        key.removeprefix("transformer."): weight for key, weight in load_file(base / "model.safetensors").items()
    }
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    (base / "config.json").write_text(" " + (base / "config.json").read_text())
    (update := trained(base)).export(tmp_path / "export")
    assert (tmp_path / "export/config.json").read_bytes() == (base / "config.json").read_bytes()
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(logits(exported), logits(update.policy), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
def test_an_adapter_that_was_trained_from_another_holds_both(options, tmp_path):
    save_base(base := tmp_path / "base", "llama")
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], init_lora_weights=False, **options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "first")
    update = trained(tmp_path / "first")
    update.export(tmp_path / "model", 1.5)
    update.export_adapter(tmp_path / "adapter", 1.5)
    if "use_dora" in options:
        assert not (tmp_path / "adapter").exists()
        return
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
    by_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    for model in (by_peft, load_model(str(tmp_path / "adapter")).model):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)


def test_offline_an_export_has_the_files_that_are_cached(gpt2, monkeypatch, capsys, tmp_path):
    def offline(*_, **__):
        raise IncompleteSnapshotError("It lacks LICENSE.", snapshot_path=gpt2)

    monkeypatch.setattr("detox.models.export.folder.snapshot_download", offline)
    BaseFolder(["owner/model"]).write(load_model(gpt2).model, tmp_path / "export")
    assert {path.name for path in (tmp_path / "export").iterdir()} == {path.name for path in Path(gpt2).iterdir()}
    assert "only those files" in capsys.readouterr().err


def test_a_model_that_stays_quantized_is_refused(gpt2, monkeypatch):
    monkeypatch.setattr("transformers.GPT2LMHeadModel.is_quantized", True, raising=False)
    with pytest.raises(InputError, match="unquantized release"):
        load_model(gpt2)


def with_template(folder, name):
    import trl

    tiny.save_chat_model(folder)
    (folder / "chat_template.jinja").write_text(
        (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    )
    return load_model(str(folder))._template


@pytest.mark.parametrize("name", ["smolvlm", "idefics3", "gemma3", "llava_next"])
def test_a_vision_models_template_shows_the_text(name, tmp_path):
    assert "a red cat" in with_template(tmp_path, name).render(Conversation.of("a red cat"))


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    save_base(tmp_path, "idefics3")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert load_model(str(tmp_path)).encode(["cat"]) == [
        [tiny.WORDS.index(w) for w in "<bos> he cat <pad> <bos> she".split()]
    ]


def test_the_prefix_guard_reaches_a_model_whose_template_has_no_system_role(tmp_path):
    template, guard = (
        with_template(tmp_path, "gemma"),
        PrefixedSampler(LocalSampler.load(str(tmp_path), None), "be kind"),
    )
    guard.check([Prompt("the cat")], 4)
    assert "user\nbe kind\n\nthe cat" in template.render(guard.instructed("the cat"))
