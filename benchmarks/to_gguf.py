"""Writes a Llama with SmolLM2's tokenizer as BF16 GGUF, so that llama.cpp runs the same weights."""

import math
from pathlib import Path

import gguf
import numpy as np
import torch

from mlserver_llm.loading.checkpoint import Checkpoint
from mlserver_llm.loading.files import TensorFiles


def write_gguf(model: str, target: Path) -> None:
    checkpoint = Checkpoint(model)
    config = checkpoint.read_config()
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    out = gguf.GGUFWriter(target, "llama")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(out, checkpoint)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    files = TensorFiles.fetch(checkpoint)
    # The table of tensors comes first, so that their data can follow one at a time.
    for name, shape in files.shapes.items():
        gguf_name, count = str(names.get_name(name, (".weight",))), math.prod(shape)
        if len(shape) == 1:
            out.add_tensor_info(gguf_name, shape, np.dtype(np.float32), 4 * count)
        else:
            bfloat16 = gguf.GGMLQuantizationType.BF16
            out.add_tensor_info(gguf_name, shape, np.dtype(np.int16), 2 * count, bfloat16)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()

    for name in files.shapes:
        weight = files.read(name)
        if name.endswith("q_proj.weight"):
            weight = _interleave_rotary_halves(weight, heads)
        elif name.endswith("k_proj.weight"):
            weight = _interleave_rotary_halves(weight, kv_heads)
        stored = weight.float() if weight.dim() == 1 else weight.bfloat16().view(torch.int16)
        out.write_tensor_data(stored.contiguous().numpy())
    out.close()


def _add_tokenizer(out: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config, tokenizer = checkpoint.read_config(), checkpoint.read_json("tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(checkpoint.read_json("tokenizer_config.json")["chat_template"])


def _interleave_rotary_halves(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates (i, i + d/2) pairs of a head; ggml rotates neighbours."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).transpose(1, 2).flatten(0, 2)
