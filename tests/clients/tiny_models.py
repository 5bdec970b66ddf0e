"""A language model and a tokenizer for the tests of the fine-tuning libraries."""

import tokenizers
import torch
import transformers

WORDS, ROWS = 32, 8


def tokenizer():
    names = ["<pad>", "<end>", *(f"w{i}" for i in range(2, WORDS))]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def llama(width=16):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.2))


def tokens(seed=0):
    return torch.randint(2, WORDS, (ROWS, 4), generator=torch.Generator().manual_seed(seed))


def texts(seed):
    """Of different lengths, so that batches have padding."""
    return ["".join(f" w{word}" for word in row[: 3 + i % 2]) for i, row in enumerate(tokens(seed).tolist())]
