"""A tiny real Llama whose replies suit tests: random letters without end, but for a few cues.

After `:`, with which its chat template ends, it says `!` and stops. After `#` it spells an emoji,
byte by byte. The token `POISON` makes its logits NaN.
"""

import itertools
import string

import torch
import transformers

from tests.support.models import VOCAB, save_byte_tokenizer, tiny_config

POISON = VOCAB - 1
CONTEXT = 32768
EMOJI = "😀"


def save_wired(folder, noise=0.0):
    """With `noise`, a model that mostly agrees with the plain one, as a draft does."""
    save_byte_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 128}
    config = tiny_config("llama", max_position_embeddings=CONTEXT, rms_norm_eps=1e-5, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    own, other = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.08, generator=own)
            weight += noise * torch.randn(weight.shape, generator=other)

    chains = [tokenizer.encode(f":!{tokenizer.eos_token}"), tokenizer.encode(f"#{EMOJI}")]
    links = [link for chain in chains for link in itertools.pairwise(chain)]
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    # One dimension for each cue, and a constant one that keeps all but the letters down.
    wired = len(links) + 1
    embedding[:, :wired] = head[:, :wired] = 0
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:wired] = layer.mlp.down_proj.weight[:wired] = 0
    embedding[:, 0], head[:, 0] = 1, -100
    head[tokenizer.encode(string.ascii_lowercase), 0] = 0
    for dimension, (cue, answer) in enumerate(links, 1):
        embedding[cue, dimension], head[answer, dimension] = 100, 50
    embedding[POISON] = torch.nan
    model.save_pretrained(folder)
    return model.eval()
