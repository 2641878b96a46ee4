"""Tiny random language models and tokenizers, and the real distilgpt2."""

import copy
import functools
import importlib.util
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rl_envs_llm import Call, CausalLM, Sampler

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
WORDS = ["<eos>", "<unk>", *"abcdefghij"]
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
CONFIGS = {
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    "llama": ("llama", {**_SIZES, "attention_dropout": 0.5}),
    "llama, eager": ("llama", {**_SIZES, "attn_implementation": "eager"}),
    "sliding": ("mistral", {**_SIZES, "sliding_window": 4}),
    "soft-capped": (
        "gemma2",
        {**_SIZES, "head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0},
    ),
    "convolution": ("lfm2", {**_SIZES, "layer_types": ["conv", "full_attention"]}),
    "recurrent": (
        "qwen3_5_text",
        {
            **_SIZES,
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 8,
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        },
    ),
    "state-space": (
        "falcon_h1",
        {
            **_SIZES,
            "head_dim": 8,
            "mamba_d_ssm": 64,
            "mamba_n_heads": 4,
            "mamba_d_head": 16,
            "mamba_d_state": 8,
            "mamba_chunk_size": 8,
        },
    ),
}
HYBRID = ["convolution", "recurrent", "state-space"]


def word_tokenizer(chat_template=None):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template=chat_template
    )


def byte_fallback_tokenizer():
    """Llama 2's kind: a run of byte tokens is decoded as a whole, and the first space is cut."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "▁a", "b", "▁the", "é"]
    backend = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def word_piece_tokenizer():
    """BERT's kind, whose clean-up removes spaces that were already written."""
    pieces = ["[UNK]", "a", "do", "##ing", "n", "##'", "##t", "'", ".", "s", "##s", "ve", "?"]
    backend = Tokenizer(models.WordPiece({x: i for i, x in enumerate(pieces)}))
    backend.decoder = decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=True
    )


def tiny_model(kind="gpt2", seed=0, **changes):
    name, sizes = CONFIGS.get(kind, (kind, _SIZES))
    ids = {"vocab_size": len(WORDS), "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        name, **{**sizes, **ids, "initializer_range": 0.2, **changes}
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tiny_lm(kind="gpt2", **options):
    return CausalLM(tiny_model(kind), tokenizer=word_tokenizer(), **options)


def save_tiny(folder, kind="gpt2"):
    tiny_model(kind).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


@functools.cache
def distilgpt2():
    return CausalLM(DISTILGPT2)


def plain_log_probs(model, prompt, completion, temperature=1.0):
    """`[len(completion), vocabulary]`, from transformers alone: one chain, no mask, no cache."""
    logits = model(torch.tensor([[*prompt, *completion]]), use_cache=False).logits[0]
    return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)


def plain_log_prob(model, prompt, completion, temperature=1.0):
    every = plain_log_probs(model, prompt, completion, temperature)
    return every[range(len(completion)), completion]


@functools.cache
def smol_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM2)


def language_model(template, ends=("<|im_end|>",)):
    """A tiny model with a real tokenizer, and one of the real templates that TRL ships."""
    tokenizer = copy.deepcopy(smol_tokenizer())
    tokenizer.add_special_tokens({"eos_token": ends[0], "extra_special_tokens": list(ends)})
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2000)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(list(ends))
    return CausalLM(model, tokenizer=tokenizer, chat_template=template and TEMPLATES / template)


class Scripted(Sampler):
    """Every episode takes these turns, which are lists of tokens. It notes what each was shown."""

    def __init__(self, lm, turns):
        super().__init__(lm)
        self.turns, self.contexts = list(turns), []

    def generate(self, prompts, **options):
        return [*map(self._call, prompts)]

    def _call(self, context):
        if context not in self.contexts:
            self.contexts.append(context)
        tokens = self.turns[self.contexts.index(context)]
        is_cut = tokens[-1] not in self.model.eos_token_ids
        text = self.model.tokenizer.decode(tokens[: None if is_cut else -1], True)
        return Call(context, tokens, [0.0] * len(tokens), None, text, is_cut)
