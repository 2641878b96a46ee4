import itertools

import pytest
import torch
from tensordict import NonTensorStack, TensorDict, assert_allclose_td
from torchrl.envs.utils import step_mdp as their_step_mdp
from toys import Counter

from rl_core import Env, SerialEnv, rollout, step_mdp


def a_step(nested):
    def entries(*names):
        return {name: torch.randn(4, 1) for name in names}

    now = entries("observation", "action", "reward", "done", "other")
    then = entries("observation", "reward", "done", "terminated")
    if nested:
        now = {"team": now, "state": torch.randn(4), "only": {"action": torch.randn(4)}}
        then = {"team": then, "state": torch.randn(4)}
    return TensorDict({**now, "next": then}, [4])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
def test_step_mdp_equals_torchrls(nested, flags):
    names = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")
    options = dict(zip(names, flags, strict=True))
    if nested:
        options |= {
            "reward_keys": ("team", "reward"),
            "done_keys": [("team", "done"), ("team", "terminated")],
            "action_keys": [("team", "action"), ("only", "action")],
        }
    step = a_step(nested)
    before = step.clone()
    ours, theirs = step_mdp(step, **options), their_step_mdp(step, **options)
    assert set(ours.keys(True)) == set(theirs.keys(True))
    assert_allclose_td(ours, theirs)
    ours["team" if nested else ()]["added"] = torch.zeros(4)
    assert set(step.keys(True)) == set(before.keys(True))


def test_step_mdp_can_write_into_a_given_tensordict():
    step, out = a_step(False), TensorDict(kept=torch.zeros(4), batch_size=[4])
    assert step_mdp(step, out) is out
    assert out["observation"] is step["next", "observation"]
    assert "kept" in out


def test_rollout_stops_at_the_first_ending():
    steps = rollout(Counter(3), 10)
    assert steps["observation"][:, 0].tolist() == [0, 1, 2]
    assert steps["next", "done"].flatten().tolist() == [False, False, True]


def test_only_the_env_that_ended_resets():
    env = SerialEnv(8, [lambda i=i: Counter(2 if i == 5 else 100) for i in range(8)])
    assert isinstance(env, Env)
    steps = rollout(env, 4, break_when_any_done=False)
    assert steps.shape == (8, 4)
    assert steps["observation"][5].tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]
    assert steps["next", "observation"][5].tolist() == [[1, 0], [2, 0], [1, 1], [2, 1]]
    assert steps["is_init"][5].flatten().tolist() == [True, False, True, False]
    others = torch.arange(8) != 5
    assert (steps["observation"][others] == torch.tensor([[0, 0], [1, 0], [2, 0], [3, 0]])).all()


def test_rollout_runs_the_policy():
    steps = rollout(SerialEnv(2, Counter), 3, lambda td: td.set("action", torch.tensor([0, 1])))
    assert steps["next", "reward"].sum((1, 2)).tolist() == [0, 3]


def test_serial_envs_nest_with_a_seed_for_each_row():
    env = SerialEnv(2, lambda: SerialEnv(3, Counter))
    env.set_seed(10)
    leaves = [leaf for inner in env.envs for leaf in inner.envs]
    assert [leaf.seed for leaf in leaves] == [10, 11, 12, 13, 14, 15]
    steps = rollout(env, 5, break_when_any_done=False)
    assert steps["observation"][1, 2, :, 0].tolist() == [0, 1, 2, 0, 1]
    env.close()
    assert all(leaf.closed for leaf in leaves)


def test_serial_env_refuses_unlike_envs():
    with pytest.raises(ValueError, match="env 1 has observations"):
        SerialEnv(2, [Counter, lambda: SerialEnv(2, Counter)])
    with pytest.raises(ValueError, match="num_workers = 0"):
        SerialEnv(0, Counter)


def test_step_mdp_keeps_text():
    before, after = NonTensorStack("a", "b"), NonTensorStack("ac", "bd")
    td = TensorDict({"text": before, "next": {"text": after}}, [2])
    assert step_mdp(td)["text"] == ["ac", "bd"]
