"""The env that fine-tuning runs in: a user's prompts, and a reward for each completion."""

import collections
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor

from rl_core import Categorical, Composite, UsageError, checked, distributed, refuse
from rl_core.nn import is_unmodified
from rl_envs_llm._chains import token_chains
from rl_envs_llm._env.hashing_env import LLMHashingEnv
from rl_envs_llm._finetune import summary
from rl_envs_llm._finetune.holdout import split
from rl_envs_llm._finetune.layouts import read_prompts
from rl_envs_llm._finetune.prompt_files import PromptSource
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._rewards.function import RewardSource
from rl_envs_llm._rewards.weighted import WeightedRewards
from rl_envs_llm._turns import rewarding
from rl_envs_llm._turns.agent import Agents, AgentSource
from rl_envs_llm._turns.chat import ChatFormat
from rl_envs_llm._turns.environment import Environments, EnvironmentSource
from rl_envs_llm._turns.episode import Call, Episode
from rl_envs_llm._turns.game import Game
from rl_envs_llm._turns.messages import Prompt
from rl_envs_llm._turns.messaging import Chat
from rl_envs_llm._turns.playing import Player
from rl_envs_llm._turns.running import Runner
from rl_envs_llm._turns.sampler import Sampler
from rl_envs_llm._turns.tools import Toolbox, ToolSource

log = logging.getLogger("rl_envs_llm")


class PromptEnv(LLMHashingEnv):
    """A hashing env that resets to the next of your prompts, in a new order for each pass.

    Under torchrun, each rank has its own share of them.

    Args:
        module: The language model, whose tokenizer and context the prompts must fit.
        prompts: A JSON Lines, CSV, Parquet or text file; a `prompts` component; a
            `datasets.Dataset`; or a list of rows.
        reward: "file.py:function", a `reward` component or a reward model; or a list of those,
            which are added up. A function asks by parameter name for any of `prompt`,
            `completion`, `prompt_ids`, `completion_ids` and the columns. One that could take
            either a sample or a batch, as `f(answer, **kwargs)` could, is first called with lists.
        reward_weights: One for each reward.
        agent: A function, as in "agent.py:run", that plays an episode through an OpenAI client.
            It returns a reward, or something for `reward` to score. It needs the plugin rl-agents.
        override_sampling: Ignore an agent's own `temperature`, `top_p` and `seed`, not refuse them.
        environment: A class, as in "game.py:Game", with an instance for each episode. Its
            `reset(**columns)` may return text to add to the prompt, and its `step(text)` answers
            a turn with `(reply, reward, done)`. With no `step`, its methods are tools.
        tools: Functions, as in ["tools.py:add"], that the model can call through its template.
            A method of the environment is given by its name.
        tool_timeout: The seconds after which a call gets an error as its reply.
        max_turns: Cut an episode after this many turns; by default 8, or 32 calls of an agent.
        concurrency: The most episodes to play at once.
        timeout: The seconds for which an agent or an environment may keep the model waiting.
        failure_reward: The reward of an episode that raises an exception or times out. By default
            it is left out, and the run stops if most are.
        lockstep: Let all episodes take each turn together, and run an environment's plain methods
            in order in the main thread, so that a run repeats to the last bit.
        num_envs: How many prompts make a batch.
        max_new_tokens: Cut a turn after this many tokens.
        max_length: The most tokens in a call, with its context; by default, what the model holds.
            Rows that need more are left out.
        stop: Strings that end a turn, as EOS does, and stay in its text.
        prompt_column: The column that holds a string, or a list of chat messages.
        chat: Whether to use the chat template; by default, if the tokenizer has one.
        chat_template_kwargs: Variables of the template, such as `enable_thinking`.
        system: A system message for the prompts that have none.
        holdout: The share of the prompts that training leaves for evaluation.
        eval_prompts: Prompts for evaluation, in place of that share.
        pass_reward: The least return that counts for pass@k.
        evaluation: Play the evaluation's prompts.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "module": {"name": "causal-lm"},
        "collector": {"name": "completions"},
        "loss": {"name": "grpo", "entropy_coeff": 0.0},
        "estimator": {"gamma": 1.0},
        "learner": {"epochs": 1, "minibatch_size": None, "learning_rate": 1e-5},
        "optimizer": {"eps": 1e-8, "max_grad_norm": 1.0},
    }

    @checked
    def __init__(
        self,
        module: CausalLM,
        *,
        prompts: PromptSource,
        reward: RewardSource | list[RewardSource] | None = None,
        reward_weights: list[float] | None = None,
        agent: AgentSource | None = None,
        override_sampling: bool = False,
        environment: EnvironmentSource | None = None,
        tools: list[ToolSource] | None = None,
        tool_timeout: Annotated[float, Interval(gt=0, le=86_400)] = 60.0,
        max_turns: Annotated[int, Interval(ge=1, le=10_000)] | None = None,
        concurrency: Annotated[int, Interval(ge=1, le=65_536)] = 256,
        timeout: Annotated[float, Interval(gt=0, le=10**7)] = 600.0,
        failure_reward: Annotated[float, Interval(ge=-1e9, le=1e9)] | None = None,
        lockstep: bool = False,
        num_envs: Annotated[int, Interval(ge=1, le=65_536)] = 4,
        max_new_tokens: Annotated[int, Interval(ge=1, le=1_000_000)] = 64,
        max_length: Annotated[int, Interval(ge=2, lt=2**31)] | None = None,
        stop: str | list[str] | None = None,
        prompt_column: str = "prompt",
        chat: bool | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        system: str | None = None,
        holdout: Annotated[float, Interval(ge=0, lt=1)] = 0.1,
        eval_prompts: PromptSource | None = None,
        pass_reward: float = 1.0,
        evaluation: bool = False,
    ) -> None:
        if not isinstance(module, CausalLM):
            raise UsageError(f"prompts need the module 'causal-lm', not {type(module).__name__}")
        self.prompts: list[Prompt] = []
        super().__init__(
            module.vocab_size,
            tokenizer=module.tokenizer,
            text_output=False,
            eos_token_id=module.eos_token_ids,
        )
        self.num_envs, self.max_new_tokens = num_envs, max_new_tokens
        self.pass_reward, self._groups = pass_reward, itertools.count()
        agents = None
        if agent is not None:
            unused: dict[str, object] = {"environment": environment, "tools": tools, "stop": stop}
            unused |= {"system": system, "lockstep": lockstep, "chat = false": chat is False}
            for name in (name for name, x in unused.items() if x):
                raise UsageError(f"an agent makes its own calls, so env.{name} cannot go with it")
            messages = Chat(module, chat_template_kwargs=chat_template_kwargs)
            agents = Agents(
                agent, module, messages, override_sampling, bool(reward), failure_reward
            )
        environments = None if environment is None else Environments(environment)
        toolbox = Toolbox.of(tools or [], environments, tool_timeout)
        schemas = toolbox.schemas if toolbox else ()
        self._chat = ChatFormat(
            module, chat=chat, system=system, tools=schemas, options=chat_template_kwargs
        )
        runner = Runner(concurrency, timeout, lockstep, failure_reward)
        limits = (_listed(stop), max_turns, max_length)
        self._player = Player(module, self._chat, runner, agents, environments, toolbox, *limits)
        self.is_rewarded = bool(reward or agents or self._player.is_rewarding)
        device, alone = module.backbone.device, not self._player.is_rewarding
        self._rewards = WeightedRewards(_listed(reward), reward_weights, device, alone)

        rows = self._read(prompts, prompt_column)
        rows, unseen = split(rows, holdout if eval_prompts is None else 0.0, self._is_usable)
        if eval_prompts is not None:
            unseen = self._read(eval_prompts, prompt_column)
        if evaluation and holdout and not unseen:
            log.warning("there are too few prompts to hold any out, so these were trained on")
        # Both sets are checked now, so that a bad row does not wait for the end of training.
        kept, self.longest = self._usable(unseen, "held-out rows") if unseen else ([], 0)
        self.prompts, self.held_out = kept, 0 if evaluation else len(kept)
        if not (evaluation and unseen):
            self.prompts, self.longest = self._usable(rows, "training rows" if unseen else "rows")
        self._own = range(len(self.prompts))
        if not evaluation and len(self.prompts) >= distributed.world_size():
            self._own = self._own[distributed.rank() :: distributed.world_size()]
        self._set_specs(torch.Size([num_envs]))
        self.set_seed(0)

    def _read(self, source: PromptSource, column: str) -> list[Prompt]:
        rows = read_prompts(source, column)
        if len(self._rewards) and any("completion" in row.columns for row in rows):
            log.warning("the reward's `completion` is the model's, not the column of that name")
        return rows

    def _length(self, prompt: Prompt) -> int:
        """The tokens that a row's longest known call needs; or 0, if it has nothing to learn."""
        prompt = self._shown(prompt)
        if self._player.has_replies and self._chat.chat and not self._chat.open(prompt).messages:
            refuse(
                f"{prompt.place} already holds the chat template, which then cannot write its "
                "later turns; give it as messages"
            )
        return len(self._chat.prompt(prompt)) + self.max_new_tokens

    def _shown(self, prompt: Prompt) -> Prompt:
        """The part of a row that the env itself puts through the chat template."""
        return self._player.agents.without_columns(prompt) if self._player.agents else prompt

    def _is_usable(self, prompt: Prompt) -> bool:
        return 0 < self._length(prompt) <= self._player.max_length

    def _usable(self, prompts: list[Prompt], what: str) -> tuple[list[Prompt], int]:
        """The rows that are not left out, and the longest one's length."""
        rewarding.check_columns(self._player, self._rewards, prompts)
        kept, longest, most = [], 0, self._player.max_length
        left_out = collections.defaultdict[str, list[str]](list)
        for prompt in prompts:
            if not (length := self._length(prompt)):
                left_out["no assistant's message to learn"].append(prompt.place)
            elif length > most:
                counted = "" if prompt.answers else ", with max_new_tokens,"
                reason = f"more tokens{counted} than the context or max_length of {most:,}"
                left_out[reason].append(f"{prompt.place}, with {length:,}")
            else:
                kept.append(prompt)
                longest = max(longest, length)
        faults = [
            f"{len(places):,} of {len(prompts):,} {what}, for having {reason} (first {places[0]})"
            for reason, places in left_out.items()
        ]
        if not kept:
            raise UsageError(f"no row is left: that leaves out {'; and '.join(faults)}")
        for fault in faults:
            log.warning("leaving out %s", fault)
        return kept, longest

    def _set_specs(self, batch: torch.Size) -> None:
        super()._set_specs(batch)
        index = Categorical(len(self.prompts) or 1, (*batch, 1))
        specs = dict(self.observation_spec.items())
        self.observation_spec = Composite(specs, prompt_index=index, shape=batch)

    def set_seed(self, seed: int) -> None:
        self.load_state_dict({"seed": seed, "drawn": 0})

    def state_dict(self) -> dict[str, Any]:
        """Where the env is in its order of prompts."""
        return {"seed": self._seed, "drawn": self._used}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self.drawn = int(state["seed"]), int(state["drawn"])
        self.delivered: int | None = None  # how many of the draws, if a collector draws ahead
        self._order = (-1, np.arange(0))  # a pass's number, and the order of its prompts

    @property
    def _used(self) -> int:
        return self.drawn if self.delivered is None else self.delivered

    @property
    def passes(self) -> float:
        """How many passes over its prompts it has made."""
        return self._used / len(self._own)

    @property
    def most_sampled(self) -> int:
        """The most tokens that the model can sample in an episode."""
        return self.max_new_tokens * self._player.max_turns

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Draw the next prompts. With `_reset`, the marked rows go back to the ones they have."""
        if td is None or "_reset" not in td:
            td = self.draw(self.num_envs).exclude("prompt_length")
        return super().reset(td).set("prompt_index", td["prompt_index"])

    def draw(self, count: int) -> TensorDictBase:
        """So many of the next prompts, as a `start` for `play`."""
        rows = [self._next_row() for _ in range(count)]
        prompts = (self._shown(self.prompts[row]) for row in rows)
        chains = [self._chat.context(self._chat.open(prompt)) for prompt in prompts]
        tokens, mask = token_chains.pad_left(chains, self._pad)
        start = TensorDict(observation=tokens, attention_mask=mask, batch_size=[count])
        start["prompt_index"] = torch.tensor(rows).unsqueeze(1)
        return start.set("prompt_length", mask.sum(1, keepdim=True))

    def close(self) -> None:
        if self._player.agents:
            self._player.agents.host.close()

    def play(
        self,
        sampler: Sampler,
        start: TensorDictBase | None = None,
        *,
        samples: int = 1,
        greedy: bool = False,
        noise: Tensor | None = None,
        max_steps: float = math.inf,
    ) -> list[Episode]:
        """Play and score a group of whole episodes from each of some prompts.

        Args:
            sampler: Generates the model's turns.
            start: The prompts, as `reset` gives them; by default, the next ones.
            samples: How many episodes make a group.
            greedy: Take the likeliest tokens.
            noise: `[episodes, most_sampled]` uniform numbers, which pick each one's tokens in turn.
            max_steps: Cut an episode that has sampled so many tokens.
        """
        start = self.reset() if start is None else start
        games = [game for game, _ in self._games(start, samples)]
        if not greedy:
            steps = int(min(self.most_sampled, math.inf if self._player.agents else max_steps))
            draws = torch.rand(len(games), steps) if noise is None else noise
            for game, own in zip(games, draws, strict=True):
                game.noise = own
        limits, keep = (self.max_new_tokens, max_steps), self._rewards.ask_for(rewarding.INSTANCE)
        with self._player.playing(sampler, games, *limits, keep_open=keep):
            sampler.release()  # a reward model, and then the update, may need its memory
            rewarding.score(self._player, self._rewards, games, len(self.prompts))
        return [game.episode for game in games]

    def evaluate(
        self, module: CausalLM, *, episodes: int | None, samples: int | None, max_steps: int
    ) -> dict[str, float] | None:
        """Play each prompt once, or so many `episodes`; with `samples` of each, if that is given.

        Without it, tokens are sampled only under tensordict's random interaction type.
        """
        if samples and not self.is_rewarded:
            raise UsageError("pass@k needs a reward, and this env has none")
        if overridden(self, module) and not (samples or self._player.has_replies):
            return None  # so that it is stepped, and the override acts
        count, played = episodes or len(self.prompts), list[Episode]()
        sampler, size = Sampler(module, batch_size=self.num_envs), samples or 1
        greedy = not samples and interaction_type() is not InteractionType.RANDOM
        for first in range(0, count, self.num_envs):
            start = self.reset()[: count - first]
            played += self.play(sampler, start, samples=size, greedy=greedy, max_steps=max_steps)
        groups = summary.group_returns(played)
        return {
            **summary.returns(played, rewarded=self.is_rewarded),
            **(summary.pass_at_k(groups, size, self.pass_reward) if samples else {}),
            **summary.metrics(played),
        }

    def _next_row(self) -> int:
        number, place = divmod(self.drawn, len(self._own))
        if self._order[0] != number:
            order = np.random.default_rng([self._seed, number]).permutation(len(self._own))
            self._order = (number, order)
        self.drawn += 1
        return self._own[self._order[1][place]]

    def _games(self, state: TensorDictBase, samples: int = 1) -> list[tuple[Game, list[int]]]:
        """A group of new games for each row of a state, each with the tokens after its prompt."""
        chains, games = token_chains.unpad(state["observation"], state["attention_mask"]), []
        columns = (state[key].flatten().tolist() for key in ("prompt_length", "prompt_index"))
        for chain, length, row in zip(chains, *columns, strict=True):
            prompt, group = self.prompts[row], next(self._groups)
            start = (prompt, self._chat.open(self._shown(prompt)), chain[:length])
            episodes = (Episode([], group=group, prompt_index=row) for _ in range(samples))
            games += [(Game(*start, episode), chain[length:]) for episode in episodes]
        return games

    @property
    def _has_reward(self) -> bool:
        return True

    def _append(self, td: TensorDictBase) -> TensorDictBase:
        if self._player.has_replies:
            raise UsageError(
                "an env with an agent, an environment or tools cannot be stepped a token at a "
                "time; the collector 'completions' and evaluation play its episodes"
            )
        following = super()._append(td).set("prompt_index", td["prompt_index"])
        if (stops := self._player.stops).strings:
            stopped = torch.tensor([stops.reached(tokens) for _, tokens in self._games(following)])
            stopped = stopped.view_as(following["done"]).to(following["done"].device)
            following["terminated"] = following["terminated"] | stopped
            following["truncated"] = following["truncated"] & ~stopped
            following["done"] = following["done"] | stopped
        return following

    def _at_limit(self, length: Tensor, prompt_length: Tensor) -> Tensor:
        return length - prompt_length >= self.max_new_tokens

    def _score(self, state: TensorDictBase, rows: Tensor) -> Tensor:
        pairs, stops = self._games(state[rows]), self._player.stops
        games = [game for game, _ in pairs]
        calls = [stops.finish(Call(game.context or [], tokens)) for game, tokens in pairs]
        self._player.complete(games, calls)
        rewarding.score(self._player, self._rewards, games, len(self.prompts))
        return torch.tensor([game.episode.total_reward for game in games], device=rows.device)


def overridden(env: PromptEnv, module: CausalLM) -> list[str]:
    """The hooks and overrides that only stepping a token at a time would call."""
    if not is_unmodified(module, type(module)):
        return [f"A hook on {type(module).__name__}"]
    return [
        f"{type(part).__name__}.{method}"
        for part, stock, method in ((env, PromptEnv, "step"), (module, CausalLM, "forward"))
        if not is_unmodified(part, stock, methods=[method])
    ]


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
