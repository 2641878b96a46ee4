"""`actor_keys` and `critic_keys`."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rl_train
from rl_core import Composite, Unbounded, UsageError
from rl_core.nn import ActorCritic, ObservationEncoder


class Lottery(gymnasium.Env):
    """One step, which pays the hidden `luck`, and 1 for an action of the sign of `cue`."""

    number = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(cue=number, hidden=spaces.Dict(luck=number, noise=number))

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else self.number

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        cue, luck, noise = self.np_random.choice([-1, 1], (3, 1)).astype("f")
        self.seen = {"cue": cue, "hidden": {"luck": luck, "noise": noise}}
        return self.seen, {}

    def step(self, action):
        right = (np.sum(action) > 0) == (self.seen["cue"][0] > 0)
        return self.seen, float(right + self.seen["hidden"]["luck"][0]), True, False, {}


KEYS = {"actor_keys": ["cue"], "critic_keys": ["!hidden.noise"], "hidden": [16]}
SHORT = {"collector.steps": 16, "frames": 2500}
REPLAY = {"learner.updates_per_frame": 0.25, "frames": 2500}


@pytest.mark.parametrize(
    "changes",
    [
        SHORT,
        SHORT | {"module.name": "recurrent", "module.state_size": 8},
        REPLAY | {"loss.name": "td3", "module.sigma": 0.3},
        REPLAY | {"loss.name": "sac", "env.discrete": True},
    ],
    ids=["ppo", "recurrent", "td3", "sac"],
)
def test_the_critic_knows_the_luck_and_the_policy_needs_only_the_cue(changes):
    recipe = {"env": {"id": Lottery}, "module": KEYS, "learner": {"learning_rate": 0.01}}
    policy = rl_train.load_policy(rl_train.train(recipe, overrides=changes, quiet=True))
    assert [*policy.inputs] == [("observation", "cue")]
    action = policy({"cue": [[1], [-1]]})
    assert ((action[0] if policy.has_state else action).flatten() > 0).tolist() == [True, False]
    values = policy.value({"cue": [[1], [1]], "hidden": {"luck": [[1], [-1]]}})
    assert values[0] - values[1] == pytest.approx(2, abs=0.25)


def test_an_exported_history_takes_only_the_actors_entries():
    env = {"id": Lottery, "transforms": [{"name": "frame-stack", "N": 3}]}
    run = rl_train.train({"env": env, "module": KEYS, "frames": 1})
    session = onnxruntime.InferenceSession(rl_train.export(run, "policy.onnx", transforms=True))
    names = [x.name for x in session.get_inputs()]
    assert names == ["observation.cue", "state.started", "state.0.observation.cue"]
    arrays = np.array([[3]], "f"), np.ones((1, 1), "f"), np.array([[0, 1, 2]], "f")
    action = session.run(["action"], dict(zip(names, arrays, strict=True)))[0]
    np.testing.assert_allclose(action, rl_train.load_policy(run)({"cue": [[1, 2, 3]]}), 1e-4)


SPEC = Composite(a=Unbounded(1), b=Composite(c=Unbounded(2), d=Unbounded(4)))


@pytest.mark.parametrize(
    ("keys", "width"),
    [(None, 7), (["b"], 6), (["a", "b.d"], 5), (["!b.c", "!absent*"], 5), (["b", "!b.d"], 2)],
)
def test_keys_name_and_leave_out_entries(keys, width):
    assert ObservationEncoder(SPEC, keys=keys)(Composite(observation=SPEC).rand()).shape == (width,)


def test_each_network_gets_its_own_copy_of_a_users_encoder():
    class Joined(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.LazyLinear(3)

        def forward(self, td):
            return self.layer(torch.cat([*td.values(True, True)], -1))

    module = ActorCritic(
        Composite(observation=SPEC), Unbounded(1), actor_keys=["a"], encoder=Joined()
    )
    networks = module.actor_network, module.critic_network
    assert [x.encoder.extractor.layer.in_features for x in networks] == [1, 7]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"module.actor_keys": ["cu"]}, "no entry 'cu'.*Did you mean 'cue'"),
        ({"module.actor_keys": ["!hiden"]}, "no entry 'hiden'.*Did you mean 'hidden'"),
        ({"module.actor_keys": []}, "nothing to read"),
        ({"module.actor_keys": ["cue", "!cue"]}, "nothing to read"),
        ({"env.id": "CartPole-v1"}, "not a dict"),
        ({"module.shared": [8]}, "share no layers"),
        ({"env.discrete": True, "loss.name": "dqn"}, "reads only actor_keys"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        rl_train.train({"env": {"id": Lottery}, "module": KEYS}, overrides=changes)
