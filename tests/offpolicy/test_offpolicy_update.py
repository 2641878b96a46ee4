"""What the shared update step gives the off-policy learner: micro-batches, teams and optimisers."""

import functools

import pytest
import torch
from runs import TINY_DQN, assert_same_run, rows, weights
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import rl_core
import rl_train
from rl_core import Categorical, Composite, Unbounded, UsageError
from rl_core.testing import example_batch
from rl_offpolicy import DQNLoss, LazyTensorStorage, OffPolicyLearner, QValuePolicy, ReplayBuffer


@pytest.mark.parametrize("sampler", ["random", "prioritized"])
def test_micro_batches_give_the_same_updates_metrics_and_priorities(sampler):
    changes = {"sampler.name": sampler, "learner.n_steps": 2, "optimizer.eps": 1e-3}
    whole = rl_train.train(TINY_DQN, overrides=changes)
    parts = rl_train.train(TINY_DQN, overrides=changes | {"learner.micro_batch_size": 5})
    assert_close(weights(parts), weights(whole), atol=1e-5, rtol=1e-4)
    assert parts.metrics["loss_qvalue"] == pytest.approx(whole.metrics["loss_qvalue"], rel=1e-4)
    states = [run.components["buffer"].state_dict()["sampler"] for run in (parts, whole)]
    assert_close(*states, atol=1e-4, rtol=1e-4)


def test_a_bare_torch_optimizer_takes_an_unclipped_step():
    spec = Composite(observation=Unbounded(3))
    module = QValuePolicy(spec, Categorical(2), hidden=[])
    loss, batch = DQNLoss(module.value_network), example_batch(module, spec)[:1, :1]
    batch["next", "reward"] += 100
    weight = module.value_network.network.weight0
    wanted = weight - 0.1 * torch.autograd.grad(loss(batch)["loss_qvalue"], weight)[0]
    buffer = ReplayBuffer(storage=LazyTensorStorage(1), batch_size=1)
    OffPolicyLearner(
        loss, buffer, learning_starts=0, learning_rate=0.1, make_optimizer=torch.optim.SGD
    ).update(batch)
    assert_close(weight, wanted)


class Signs(rl_core.Env):
    """Reds are paid for repeating their own bit, and the blue for the opposite. Red 1 is absent."""

    groups, sizes = ("red", "blue"), (2, 1)
    batch_size = torch.Size([])
    observation_spec = Composite(
        red=Composite(
            observation=Categorical(2, (2,)), mask=Categorical(2, (2, 1), dtype=torch.bool), shape=2
        ),
        blue=Composite(observation=Categorical(2, (1,)), shape=1),
    )
    action_spec = Composite(
        {
            x: Composite(action=Categorical(2, (n,)), shape=n)
            for x, n in zip(groups, sizes, strict=True)
        }
    )

    def reset(self, td=None):
        return self.observation_spec.rand().set(("red", "mask"), torch.tensor([[True], [False]]))

    def step(self, td):
        def flags(*shape):
            over = torch.ones(*shape, 1, dtype=torch.bool)
            return {"done": over, "terminated": over, "truncated": ~over}

        following = self.reset().update(flags())
        for team, size in zip(self.groups, self.sizes, strict=True):
            same = td[team, "action"] == td[team, "observation"]
            following[team].update(
                {"reward": (same == (team == "red")).float()[:, None], **flags(size)}
            )
        following["red", "reward"][1] = torch.nan
        return td.set("next", following)

    def state_dict(self):
        return {"stateless": True}

    def load_state_dict(self, state):
        pass


class TeamValues(nn.Module):
    def __init__(self, observation_spec, action_spec, groups):
        super().__init__()
        make = functools.partial(QValuePolicy, hidden=[8], eps_end=0.5)
        self.policies = nn.ModuleDict(
            {x: make(observation_spec[x], action_spec[x]) for x in groups}
        )
        self.in_keys = [(team, "observation") for team in groups]
        self.out_keys = [(team, key) for team in groups for key in ("action", "action_value")]

    @property
    def value_network(self):
        return {team: policy.value_network for team, policy in self.policies.items()}

    def forward(self, td):
        for team, policy in self.policies.items():
            policy(td[team])
        return td


TEAMS = {
    **TINY_DQN,
    "frames": 320,
    "env": {"name": Signs, "num_envs": 4},
    "module": TeamValues,
    "sampler": {"name": "prioritized"},
    "learner": {
        "learning_starts": 32,
        "updates_per_frame": 0.5,
        "learning_rate": 0.02,
        "micro_batch_size": 9,
    },
}


def test_each_team_learns_its_own_values_from_one_buffer_and_resumes_exactly():
    run = rl_train.train(TEAMS)
    assert {"red/loss_qvalue", "blue/loss_qvalue", "red/updates", "buffer_size"} <= rows(run)[
        -1
    ].keys()
    bits = TensorDict(observation=torch.arange(2), batch_size=[2])
    for team, wanted in (("red", torch.eye(2)), ("blue", 1 - torch.eye(2))):
        values = run.components["module"].value_network[team](bits)["action_value"]
        assert_close(values, wanted, atol=0.1, rtol=0)
    assert_same_run(
        rl_train.resume(rl_train.train(TEAMS, overrides={"frames": 100}), frames=320), run
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learner.n_steps": 2, "teams.red.loss.gamma": 0.3}, "to have one gamma"),
        ({"learner": {"name": "offline", "dataset": "x"}}, "offline learning is for one agent"),
    ],
)
def test_what_teams_cannot_have_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        rl_train.train(TEAMS, overrides=changes)
