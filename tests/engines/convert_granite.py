"""Writes IBM's Granite 4.0 350M, which calls tools, as an 8-bit GGUF. Ollama cannot import it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from servers import CACHE, FIRST_LAYER, TOOL_MODEL

SOURCE = CACHE / "granite"
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "shared_mlp.output_linear": "ffn_down",
}
Weights = NDArray[np.float32]


def stored_tensors() -> Iterator[tuple[str, Weights]]:
    """They are bfloat16, which numpy lacks: the upper half of a float32."""
    raw = np.memmap(SOURCE / "model.safetensors", mode="r")
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    for name, entry in json.loads(raw[8:start].tobytes()).items():
        if name.endswith(".weight"):
            begin, end = entry["data_offsets"]
            halves = raw[start + begin : start + end].view(np.uint16).astype(np.uint32)
            yield (
                name.removesuffix(".weight"),
                (halves << 16).view(np.float32).reshape(entry["shape"]),
            )


def tensors(head_size: int, layers: int) -> Iterator[tuple[str, Weights]]:
    for name, weights in stored_tensors():
        if name in NAMES:
            yield NAMES[name], weights
            continue
        layer, part = name.removeprefix("model.layers.").split(".", 1)
        if int(layer) >= layers:
            continue
        if part == "shared_mlp.input_linear":
            yield from zip(
                [f"blk.{layer}.ffn_gate", f"blk.{layer}.ffn_up"], np.split(weights, 2), strict=True
            )
        elif NAMES[part] in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbouring pairs, and the original a head's two halves.
            paired = weights.reshape(-1, 2, head_size // 2, weights.shape[1]).swapaxes(1, 2)
            yield f"blk.{layer}.{NAMES[part]}", paired.reshape(weights.shape)
        else:
            yield f"blk.{layer}.{NAMES[part]}", weights


def add_tokenizer(writer: Any, config: Any) -> None:
    tokenizer = json.loads((SOURCE / "tokenizer.json").read_text())
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    texts |= {number: token["content"] for number, token in added.items()}
    kinds = {
        number: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for number, token in added.items()
    }
    numbers = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_token_list([texts[number] for number in numbers])
    writer.add_token_types([kinds.get(number, gguf.TokenType.NORMAL) for number in numbers])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template((SOURCE / "chat_template.jinja").read_text())


def write(target: Path, config: Any) -> None:
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "granite")
    for add, key in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "shared_intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_attention_scale, "attention_multiplier"),
        (writer.add_embedding_scale, "embedding_multiplier"),
        (writer.add_residual_scale, "residual_multiplier"),
        (writer.add_logit_scale, "logits_scaling"),
    ]:
        add(config[key])
    add_tokenizer(writer, config)
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in tensors(head_size, config["num_hidden_layers"]):
        kind = (
            gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        )
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)


def main() -> None:
    config = json.loads((SOURCE / "config.json").read_text())
    write(TOOL_MODEL, config)
    write(FIRST_LAYER, config | {"num_hidden_layers": 1})


if __name__ == "__main__":
    main()
