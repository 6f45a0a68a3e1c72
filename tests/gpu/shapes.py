"""Models that are only a shape. vLLM fills them with random weights, which take as long as any."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

# Each is one token here, and four bytes, which is one token to `dio mock` too.
WORDS = re.findall(
    r" \w+",
    " the and for are but not you all any can had her was one our out"
    " day get has him his how man new now old see two way who boy did",
)
SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
LONGEST_CONTEXT = 131_072
DTYPE, NUMBER_BYTES = "bfloat16", 2

# A byte-level tokenizer spells each byte as a printable character, and a space as Ġ.
_BYTES = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
_MERGES = sorted(
    {("Ġ" + word[1:end], word[end]) for word in WORDS for end in range(1, len(word))},
    key=lambda pair: (len(pair[0]), pair),
)
_TOKENS = [*SPECIAL, *_BYTES, *(start + letter for start, letter in _MERGES)]
END_TOKEN, WORD_TOKEN = _TOKENS.index("<|end|>"), _TOKENS.index("Ġthe")


def prose(tokens: int) -> str:
    """New text at every call, so that no run finds another's in a cache."""
    return "".join(random.choices(WORDS, k=tokens))


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int = 128_256

    @property
    def kv_bytes(self) -> int:
        """For one token."""
        return 2 * self.layers * self._kv_width * NUMBER_BYTES

    @property
    def weight_bytes(self) -> int:
        layer = 2 * self.hidden + 2 * self._kv_width + 3 * self.intermediate
        return self.hidden * (self.layers * layer + 2 * self.vocabulary) * NUMBER_BYTES

    @property
    def _kv_width(self) -> int:
        return self.kv_heads * self.hidden // self.heads

    def write(self, folder: Path) -> Path:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "torch_dtype": DTYPE,
            "max_position_embeddings": LONGEST_CONTEXT,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500_000.0,
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            "bos_token_id": END_TOKEN,
            "eos_token_id": END_TOKEN,
        }
        tokenizer_config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": SPECIAL[END_TOKEN],
            "chat_template": TEMPLATE,
            "model_max_length": LONGEST_CONTEXT,
            "clean_up_tokenization_spaces": False,
        }
        files = {"config": config, "tokenizer": _tokenizer(), "tokenizer_config": tokenizer_config}
        for name, content in files.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder


LLAMA_8B = Shape("Llama 3.1 8B", 32, hidden=4096, intermediate=14336, heads=32, kv_heads=8)
LLAMA_1B = Shape("Llama 3.2 1B", 16, hidden=2048, intermediate=8192, heads=32, kv_heads=8)
TINY = Shape("a toy", 1, hidden=64, intermediate=256, heads=1, kv_heads=1, vocabulary=512)


def _tokenizer() -> dict[str, object]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **plain}
            for number, token in enumerate(SPECIAL)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: number for number, token in enumerate(_TOKENS)},
            "merges": [" ".join(pair) for pair in _MERGES],
        },
    }
