"""A GPT-2 or SmolLM2 model in fp32, as llama.cpp reads it. conda-forge's llama.cpp comes without its converter."""

import tempfile
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def _add_shape(file: Any, config: Any) -> None:
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        file.add_feed_forward_length(4 * config.hidden_size)
        file.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        file.add_feed_forward_length(config.intermediate_size)
        file.add_head_count_kv(config.num_key_value_heads)
        file.add_layer_norm_rms_eps(config.rms_norm_eps)
        file.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_vocabulary(file: Any, config: Any, tokenizer: Any) -> None:
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2" if config.model_type == "gpt2" else "smollm")
    tokens = range(len(tokenizer))
    special = tokenizer.added_tokens_decoder
    file.add_token_list(tokenizer.convert_ids_to_tokens(tokens))
    file.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        config.save_pretrained(folder)
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file)


def _in_gguf_layout(key: str, weight: torch.Tensor, config: Any) -> torch.Tensor:
    if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not a head's two halves
        return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if key.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):  # GPT-2 stores these transposed
        return weight.T.contiguous()
    return weight


def write_gguf(name: str, path: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name).float().requires_grad_(False)
    config = model.config
    file = gguf.GGUFWriter(path, config.model_type)
    _add_shape(file, config)
    _add_vocabulary(file, config, AutoTokenizer.from_pretrained(name))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for key, weight in model.named_parameters():
        gguf_name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        file.add_tensor(gguf_name, _in_gguf_layout(key, weight, config).numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
