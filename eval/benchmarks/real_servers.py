"""`transformers serve` and llama.cpp's `llama-server`, started on loopback."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from transformers import AutoModelForCausalLM, AutoTokenizer

_START_SECONDS = 300


@contextmanager
def _serving(*command: str) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
        try:
            for _ in range(_START_SECONDS):
                with suppress(OSError):
                    build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health", timeout=5)
                    break
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read()[-2000:]}")
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()
            server.wait()


@contextmanager
def transformers_serve(model: str) -> Iterator[str]:
    """Yields the URL."""
    program = str(Path(sys.executable).with_name("transformers"))
    with _serving(program, "serve", model, "--device", "cpu", "--dtype", "float32") as url:
        yield url


@contextmanager
def llama_server(model: str, threads: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, file := f"{folder}/model.gguf")
        options = ["--alias", model, "--parallel", "16", "--ctx-size", "8192", "--threads", str(threads)]
        with _serving("llama-server", "--model", file, *options) as url:
            yield url


def write_gguf(name: str, path: str) -> None:
    """A SmolLM2 model in fp32. conda-forge's llama.cpp comes without its converter."""
    import gguf

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    tokens, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    file.add_token_list(tokenizer.convert_ids_to_tokens(tokens))
    file.add_token_types([gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        config.save_pretrained(folder)
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        file.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.detach().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
