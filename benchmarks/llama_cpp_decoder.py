"""The same models in llama.cpp, whose int8 and int4 also round the activations to 8 bits."""

import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from decoders import Decoded, Decoder, pretrained, timed
from torch import Tensor

FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def _describe(writer: Any, config: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _as_llama_cpp_has_it(name: str, weight: Tensor, config: Any) -> Tensor:
    if ".c_" in name and weight.dim() == 2:
        return weight.T
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # It rotates neighbouring features, and Transformers those half a head apart.
        return weight.view(-1, 2, config.head_dim // 2, weight.size(1)).transpose(1, 2).flatten(0, 2)
    return weight


def _write(name: str, weights: str, path: Path) -> None:
    model = pretrained(name, torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    _describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for own_name, weight in model.named_parameters():
        is_multiplied = weight.dim() == 2 and "wpe" not in own_name
        kind = gguf.GGMLQuantizationType[FORMATS[weights] if is_multiplied else "F32"]
        values = gguf.quantize(_as_llama_cpp_has_it(own_name, weight, config).contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(own_name, (".weight", ".bias")), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _next_tokens(context: Any, words: int, tokens: list[list[int]], start: int) -> list[list[int]]:
    entries = [(row, i, token) for row, own in enumerate(tokens) for i, token in enumerate(own)]
    batch = llama_cpp.llama_batch_init(len(entries), 0, 1)
    batch.n_tokens = len(entries)
    for entry, (row, i, token) in enumerate(entries):
        batch.token[entry], batch.pos[entry], batch.logits[entry] = (
            token,
            start + i,
            i + 1 == len(tokens[row]),
        )
        batch.n_seq_id[entry], batch.seq_id[entry][0] = 1, row
    status = llama_cpp.llama_decode(context, batch)
    llama_cpp.llama_batch_free(batch)
    if status != 0:
        raise RuntimeError(f"llama_decode returned {status}")
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), words))
    return [[token] for token in logits.argmax(1).tolist()]


def decoder(name: str, weights: str) -> Decoder:
    llama_cpp.llama_log_set(_SILENCE, None)
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write(name, weights, path := Path(folder, "model.gguf"))
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {name}")
    words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def decode(prompt: Tensor, count: int) -> Decoded:
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.n_ctx = prompt.size(0), prompt.size(0) * (prompt.size(1) + count)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        context = llama_cpp.llama_init_from_model(model, options)
        tokens, start, columns, ends = prompt.tolist(), 0, [], []
        for _ in range(count):
            tokens, start = _next_tokens(context, words, tokens, start), start + len(tokens[0])
            columns.append(tokens)
            ends.append(time.perf_counter())
        llama_cpp.llama_free(context)
        return timed(ends, np.concatenate(columns, 1).tolist())

    weakref.finalize(decode, llama_cpp.llama_model_free, model)
    return decode
