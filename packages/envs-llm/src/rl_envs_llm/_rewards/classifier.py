"""A sequence-classification model as a reward."""

import os
import weakref
from pathlib import Path
from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import nn

from rl_core import UsageError, checked, did_you_mean, find_file
from rl_envs_llm._model import loading

_LOADED = weakref.WeakValueDictionary[object, nn.Module]()


def _shared_model(
    source: str | os.PathLike[str], trust_remote_code: bool, device: torch.device | str
) -> nn.Module:
    """Load a model in the dtype of its files, once for both training and its evaluation."""
    folder = find_file(source)
    files = {(x.resolve(), x.stat().st_mtime_ns) for x in folder.rglob("*")} if folder else {source}
    key = (frozenset(files), trust_remote_code, str(device))
    if (model := _LOADED.get(key)) is None:
        model = loading.load_model(source, "auto", trust_remote_code, "classifier").to(device)
    return _LOADED.setdefault(key, model)


def is_classifier(reward: object) -> bool:
    return any(x.__name__.endswith("ForSequenceClassification") for x in type(reward).__mro__)


class Classifier:
    """A reward model's logit for the prompt and its completion.

    They are given as a conversation if the model's tokenizer has a chat template, and otherwise as
    one text. A text that is too long for the model loses its start.

    Args:
        model: A sequence-classification model: its name on the Hugging Face hub, a folder, or
            the loaded model.
        label: Whose logit to take, if the model has several.
        tokenizer: A name, a folder or a loaded tokenizer; by default, the model's.
        batch_size: The most texts in one forward pass.
        trust_remote_code: Let the model's repository run its own code.
        device: Where to put a model that is given by name.
    """

    @checked
    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        label: str | None = None,
        tokenizer: Any = None,
        batch_size: Annotated[int, Interval(ge=1, le=65_536)] = 16,
        trust_remote_code: bool = False,
        device: Any = "cpu",
    ) -> None:
        loaded: Any = model
        if not isinstance(model, nn.Module):
            loaded = _shared_model(model, trust_remote_code, device)
        self._tokenizer = loading.tokenizer_of(model, tokenizer, trust_remote_code)
        self._model, self._batch_size = loaded.eval(), batch_size
        name = loaded.name_or_path if isinstance(model, nn.Module) else model
        self.__name__ = Path(name).name or "classifier"
        labels = {name: int(index) for index, name in loaded.config.id2label.items()}
        if label not in labels and (label is not None or len(labels) > 1):
            raise UsageError(
                f"the reward model {self.__name__} needs one of its labels, as in reward = "
                f'{{ name = "classifier", model = "...", label = "..." }}. '
                f"{did_you_mean(label or '', labels)}"
            )
        self._label = labels.get(label or "", 0)
        context = getattr(loaded.config, "max_position_embeddings", None) or 2**31
        self._longest = min(self._tokenizer.model_max_length, context)

    @torch.no_grad()
    def __call__(
        self, prompts: list[Any], completions: list[Any], _turns: list[Any] | None = None
    ) -> list[float]:
        """Score each completion, or the whole of its conversation if `_turns` has several."""
        answers = [x if len(x) > 1 else y for x, y in zip(_turns or (), completions, strict=False)]
        chains = list(map(self._encode, prompts, answers or completions))
        # A decoder finds a row's last token by its padding, and with none takes one row at a time.
        pad = self._model.config.get_text_config().pad_token_id
        size, scores = 1 if pad is None else self._batch_size, []
        for start in range(0, len(chains), size):
            part = [torch.tensor(chain) for chain in chains[start : start + size]]
            tokens = nn.utils.rnn.pad_sequence(part, True, pad or 0)
            mask = nn.utils.rnn.pad_sequence([torch.ones_like(x) for x in part], True)
            device = self._model.device
            output = self._model(input_ids=tokens.to(device), attention_mask=mask.to(device))
            scores += output.logits[:, self._label].tolist()
        return scores

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        tokenizer, pairs = self._tokenizer, (("user", prompt), ("assistant", completion))
        parts = [[{"role": role, "content": x}] if isinstance(x, str) else x for role, x in pairs]
        messages, chat = [*parts[0], *parts[1]], bool(tokenizer.chat_template)
        if chat:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = ("" if isinstance(completion, str) else "\n").join(
                x["content"] for x in messages
            )
        chain = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        # The first token stays, since an encoder classifies by it.
        return [chain[0], *chain[max(len(chain) - self._longest, 0) + 1 :]]
