"""The hashing env and the prefix forest."""

import functools
import logging
import warnings
from typing import Any

import torch
from tensordict import TensorDict

from rl_bench._harness.side import Rows, Side
from rl_envs_llm import ChainHash, LLMHashingEnv, PrefixForest

MODEL, VOCAB = "distilbert/distilgpt2", 50_257
EDGES = 4096


def rows() -> Rows:
    return {
        "env step 256x512": functools.partial(_step, text=False),
        "env step 256x512, text": functools.partial(_step, text=True),
        "forest insert, new": functools.partial(_insert, repeated=False),
        "forest insert, repeated": functools.partial(_insert, repeated=True),
        "no collision in 10 million chains": lambda: {
            "ours": _count_distinct,
            "work": float,
            "unit": "chain",
        },
    }


def _step(text: bool) -> dict[str, Any]:
    tokenizer = None
    if text:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODEL)
    torch.manual_seed(0)
    tokens, action = torch.randint(VOCAB, (256, 512)), torch.randint(VOCAB, (256, 1))

    def stepping(make: Any) -> Side:
        env = make(VOCAB, tokenizer=tokenizer, text_output=text)
        state = env.reset(TensorDict(observation=tokens, batch_size=[256]))
        state.update({"observation": tokens, "action": action})
        return lambda: env.step(state).pop("next")

    def peer() -> dict[str, Side]:
        from torchrl.envs.llm import LLMHashingEnv as TheirEnv

        with warnings.catch_warnings(action="ignore"):
            return {"TorchRL": stepping(TheirEnv)}

    def check(ours: TensorDict, theirs: TensorDict) -> None:
        assert (ours["observation"] == theirs["observation"]).all(), "the tokens differ"
        assert not text or ours["text"] == theirs["text"], "the texts differ"

    target = 15 if text else 1
    return {"ours": stepping(LLMHashingEnv), "peer": peer, "check": check, "target": target}


def _insert(repeated: bool) -> dict[str, Any]:
    """One rollout, which is what TorchRL's forest takes. Ours also computes the ids."""
    torch.manual_seed(0)
    tokens, empty = torch.randint(VOCAB, (EDGES,)), torch.zeros(1, dtype=torch.int64)
    ids = torch.cat([empty, ChainHash()(empty, empty, tokens)]).unsqueeze(1)

    def inserting(make: Any, insert: Any) -> Side:
        kept = make()

        def side() -> int:
            forest = kept if repeated else make()
            insert(forest)
            return len(forest)

        return side

    def peer() -> dict[str, Side]:
        from torchrl.data import MCTSForest

        logging.getLogger("torchrl").setLevel(logging.WARNING)  # it reports every new storage
        flag = torch.zeros(EDGES, 1, dtype=torch.bool)
        following = {"hashing": ids[1:], "reward": flag.float(), "done": flag, "terminated": flag}
        steps: Any = {"hashing": ids[:-1], "action": tokens.unsqueeze(1), "next": following}
        rollout = TensorDict(steps, [EDGES])
        make = functools.partial(MCTSForest, observation_keys=["hashing"], max_size=2 * EDGES)
        return {"TorchRL": inserting(make, lambda forest: forest.extend(rollout))}

    def check(ours: int, theirs: int) -> None:
        assert ours == theirs == EDGES, f"the forests have {ours} and {theirs} edges"

    ours = inserting(PrefixForest, lambda forest: forest.insert(tokens))
    return {"ours": ours, "peer": peer, "check": check, "target": 10}


def _count_distinct() -> int:
    """Hash three families of highly regular chains, and fail if any two share an id."""

    def extend(ids: torch.Tensor, length: int, tokens: torch.Tensor) -> torch.Tensor:
        """Each of the chains, which have this length, with each of the tokens."""
        before, after = torch.cartesian_prod(ids, tokens).T.unsqueeze(2)
        return ChainHash()(before, torch.full_like(before, length), after).flatten()

    families = [torch.zeros(1, dtype=torch.int64)]
    for length in range(21):  # every chain of up to 21 zeros and ones
        families.append(extend(families[-1], length, torch.arange(2)))
    tokens = torch.arange(2, 2002)  # every pair of 2,000 more tokens
    families.append(extend(extend(families[0], 0, tokens), 1, tokens))
    runs = torch.arange(2002, 3902).unsqueeze(1).expand(-1, 1000)  # one token, up to 1,000 times
    families.append(ChainHash()(0 * runs[:, :1], 0 * runs[:, :1], runs).flatten())
    ids = torch.cat(families).numpy()
    ids.sort()
    collisions = int((ids[1:] == ids[:-1]).sum())
    assert len(ids) >= 10**7
    assert not collisions, f"{collisions} collisions among {len(ids):,} chains"
    return len(ids)
