"""What the policies share: their options, their teams, and the count that exploration follows."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval, MaxLen
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

import rl_core.nn
from rl_core import Composite, Side, Spec, UsageError, checked, distributed, sides_by_team
from rl_core.nn import Encoder, TeamNetworks, update_statistics
from rl_offpolicy._modules.blueprint import Blueprint
from rl_offpolicy._modules.networks import exploring
from rl_offpolicy._modules.norms import Norm

RANDOM_PHASE, EPSILON = 0, 1  # their places in `Explorer.starts`
_HELD = "held_noise"
Frames = Annotated[int, Interval(ge=0, le=10**12)]
_Sizes = Annotated[Sequence[Annotated[int, Interval(ge=1, le=16_384)]], MaxLen(64)]


def frames_of(batch: TensorDictBase) -> int:
    """How many steps all ranks' batches have. Masked ones count, so that the ranks agree."""
    return batch.shape.numel() * distributed.world_size()


class Explorer(nn.Module):
    """What the modules share. Exploration follows the buffer `frames`, and so is in the weights.

    In an env with teams, each of a module's networks is a dict with one for each team.

    Args:
        groups: The env's teams.
        team_sides: What each of them knows of its side.
        critic_sees: Whose observations and actions a centralised critic sees. With "side", they are
            of every team on its side, or of all teams if the sides are not known. With "team",
            they are its own team's.
        share_params: The agents of a team use the same weights.
        agent_id: Each agent of a team also sees its own index, so that agents which share weights
            can take different roles.
        actor_keys: The entries of a dict observation that the policy reads, by default all. A
            loaded or exported policy takes only these. "!name" leaves one out.
        critic_keys: The entries that the critics read. They may know what a real robot could not.
        encoder: A feature extractor of your own, which maps `[batch, *shape]` observations to
            `[batch, features]`. The policy has it, and the critics have a copy of their own.
        hidden: The layer sizes of each network.
        critic_hidden: Those of the critics, if they differ. Critics gain more from size than
            a policy does. With `dueling`, these are the state value's.
        activation: What follows each hidden layer: "tanh", "relu", "elu", "gelu" or "silu", or any
            class, as in "torch.nn:Mish".
        norm: Normalise each hidden layer, which steadies the critics. Batch norm covers the inputs
            too, and acts by its running moments.
        residual: The layers after the first come in pairs, each of which adds to the output of the
            first. So a pair must end in that size, as in `[128, 256, 128]`.
        normalize_observations: Standardise observations by running moments, which are saved
            with the weights.
        init_random_frames: Explore at random for this many frames, to fill the buffer broadly.
        noise_hold: For how many steps, on average, each value of the exploring noise lasts, in
            random actions too. Noise that is drawn anew in each step cancels out, and held noise
            gets far from where episodes start. It is for one agent with continuous actions.
    """

    changeable_options = (
        "init_random_frames",
        "eps_init",
        "eps_end",
        "annealing_num_steps",
        "sigma",
    )
    is_offline = False
    """Whether it learns from a dataset alone, and so never explores."""
    frames: Tensor
    starts: Tensor | None
    """The `frames` at which the random phase and epsilon last began, unless both began at 0."""
    in_keys: list[NestedKey]
    out_keys: list[NestedKey]

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        groups: Sequence[Any] | None = None,
        team_sides: Mapping[str, Side] | None = None,
        critic_sees: Literal["side", "team"] = "side",
        share_params: bool = True,
        agent_id: bool = False,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        encoder: Encoder | None = None,
        hidden: _Sizes = (256, 256),
        critic_hidden: _Sizes | None = None,
        activation: str | Callable[[], nn.Module] = "relu",
        norm: Norm | None = None,
        residual: bool = False,
        normalize_observations: bool = False,
        init_random_frames: Frames = 0,
        noise_hold: Annotated[int, Interval(ge=1, le=10**6)] = 1,
    ) -> None:
        super().__init__()
        teams = list(groups) if groups and all(groups) else [()]
        if teams == [()] and (agent_id or not share_params):
            raise UsageError("agent_id and share_params are for an env with teams")
        if teams != [()] and norm == "batch":
            raise UsageError('batch norm would count absent agents; for teams, take norm = "layer"')
        actions = action_spec if isinstance(action_spec, Composite) else {"action": action_spec}
        state = dict(observation_spec.items()).get("state")
        env = SimpleNamespace(observation_spec=observation_spec, groups=teams)
        sides: Mapping[Any, Side] = team_sides or sides_by_team(env)

        def blueprint(
            team: Any, extractor: Encoder | None, others: Sequence[str] = ()
        ) -> Blueprint:
            seen: Any = observation_spec[team] if team else observation_spec
            taken: Any = actions[team] if team else actions
            for key, spec in (("observation", seen), ("action", taken)):
                if key not in spec:
                    raise UsageError(
                        f"an off-policy module needs one agent's entry {key!r}; "
                        f"the env has {[*spec]}"
                    )
            return Blueprint(
                seen["observation"].unbatched(len(seen.shape)),
                taken["action"].unbatched(len(seen.shape)),
                None if state is None else state.unbatched(len(observation_spec.shape)),
                agents=seen.shape[-1] if team else 0,
                waits=bool(team) and "acted" in seen,
                side=sides.get(team),
                others={other: blueprint(other, copy.deepcopy(encoder)) for other in others},
                critics_see_others=critic_sees == "side",
                actor_keys=actor_keys,
                critic_keys=critic_keys,
                extractor=extractor,
                hidden=hidden,
                critic_hidden=hidden if critic_hidden is None else critic_hidden,
                activation=rl_core.nn.activation(activation),
                norm=norm,
                residual=residual,
                normalize=normalize_observations,
                share_params=share_params,
                agent_id=agent_id,
            )

        extractors = [encoder, *(copy.deepcopy(encoder) for _ in teams[1:])]
        self._blueprints: dict[Any, Blueprint] = {
            team: blueprint(team, extractor, sides[team].others if team else ())
            for team, extractor in zip(teams, extractors, strict=True)
        }
        if noise_hold > 1 and (teams != [()] or self._blueprints[()].choices):
            raise UsageError("noise_hold is for one agent with continuous actions")
        self.init_random_frames, self.noise_hold = init_random_frames, noise_hold
        self.register_buffer("frames", torch.zeros((), dtype=torch.int64))
        self.register_buffer("starts", None)
        self.register_load_state_dict_pre_hook(_expect_starts)

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Move exploration on by the steps of `batch`, and add them to the normalisers."""
        self.frames += frames_of(batch)
        update_statistics(batch, *self.children())

    def restart(self, options: Collection[str]) -> None:
        """Begin exploring anew, as far as a run that starts from these weights asks for that."""
        asked = [name in options for name in ("init_random_frames", "eps_init")]
        if any(asked):
            before = torch.zeros(2, dtype=torch.int64) if self.starts is None else self.starts.cpu()
            self.starts = self.frames.cpu().where(torch.tensor(asked), before).to(self.frames)

    def _for_each_team(self, make: Callable[[Blueprint], nn.Module]) -> Any:
        networks = {team: make(blueprint) for team, blueprint in self._blueprints.items()}
        return networks[()] if () in networks else TeamNetworks(networks)

    def _run(self, network: nn.Module, td: TensorDictBase) -> TensorDictBase:
        if isinstance(network, TeamNetworks):
            return network(td, self._act)
        return self._act(network, td)

    def _act(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        """Act for one agent, or for one team."""
        raise NotImplementedError

    def _explores(self) -> bool:
        return exploring() and not self.is_offline

    def _held(self, noise: Tensor, td: TensorDictBase) -> Tensor:
        """The last step's noise, with each entry renewed from `noise` once in `noise_hold`.

        It goes from step to step as a recurrent state does, so a collector resumes with it.
        """
        if self.noise_hold == 1:
            return noise
        if _HELD not in td:
            td.set(_HELD, noise)
        noise = noise.where(torch.rand_like(noise) < 1 / self.noise_hold, td[_HELD])
        td.set(("next", _HELD), noise)
        return noise

    def _warming_up(self) -> Tensor:
        return self._frames_since(RANDOM_PHASE) < self.init_random_frames

    def _frames_since(self, start: int) -> Tensor:
        return self.frames if self.starts is None else self.frames - self.starts[start]


def _expect_starts(module: Explorer, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """Make room for `starts` before weights are loaded, if those have it."""
    module.starts = module.frames.new_zeros(2) if f"{prefix}starts" in state else None
