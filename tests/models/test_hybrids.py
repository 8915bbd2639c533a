"""Models with Mamba layers, against transformers' own forward pass on one unpadded row."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from detox.generation.engines.engine import sample
from detox.generation.settings import Sampling
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from tests import tiny
from tests.models.test_architectures import logits, trained

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_n_groups": 1, "mamba_chunk_size": 8}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
HYBRIDS = {
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "nemotron_h": NEMOTRON | {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
}
PROMPTS = [[7, 9, 11, 8, 6, 12, 13, 14, 15, 16, 9], [8, 9], [10], [12, 6], [20, 21, 22], [17], [18], [19]]


def saved(folder, kind, **options):
    """The biases start at zero, where they could hide a leak."""
    model = AutoModelForCausalLM.from_config(tiny.config(kind, **HYBRIDS[kind], **options)).eval()
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", HYBRIDS)
def test_the_default_lora_trains_and_merges_and_leaves_the_scans_weights_alone(kind, tmp_path):
    base = saved(tmp_path / "base", kind)
    update = trained(tmp_path / "base")
    update.export(tmp_path / "export")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(logits(exported), logits(update.policy), atol=1e-4, rtol=1e-4)
    before = base.state_dict()
    changed = {key.split(".")[-2] for key, weight in exported.state_dict().items() if not weight.equal(before[key])}
    assert {"in_proj", "q_proj", "up_proj"} <= changed
    assert not {"out_proj", "x_proj", "dt_proj", "conv1d"} & changed


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in HYBRIDS), ("falcon_h1", {"mamba_proj_bias": True})], ids=str
)
@torch.no_grad()
def test_a_batch_gives_what_each_row_gives_alone(kind, options, tmp_path, monkeypatch):
    model = saved(tmp_path, kind, **options)
    lm = load_model(str(tmp_path))
    alone = torch.stack([model(input_ids=torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS])
    predicted = Predictor(lm.model)([Group(prompt, [[7]]) for prompt in PROMPTS]).log_probs
    torch.testing.assert_close(predicted, alone.log_softmax(-1), atol=1e-4, rtol=0)

    drawn_from = []

    def record(batch_logits, *_):
        drawn_from.extend(batch_logits)
        return batch_logits.argmax(-1)

    monkeypatch.setattr("detox.generation.engines.engine.draw_tokens", record)
    sample(lm, PROMPTS, range(len(PROMPTS)), Sampling(1, 1))
    distances = (alone[:, None] - torch.stack(drawn_from)).abs().amax(-1)  # the engine orders the rows as it likes
    assert distances.amin(1).max() < 1e-4
