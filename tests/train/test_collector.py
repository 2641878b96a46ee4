import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close
from toys import Counter, GymCounter

from rl_core import SerialEnv, Unbounded, UsageError, rollout
from rl_core.nn import Actor, ActorCritic
from rl_envs import GymEnv, GymWrapper
from rl_train import Collector, EpisodeCollector
from rl_train._collect.returns import Returns


def policy_for(env, **options):
    return ActorCritic(env.observation_spec, env.action_spec, hidden=[8], **options)


def collect(collector, batches):
    return [batch.clone() for _, batch in zip(range(batches), collector, strict=False)]


def counters(mode, lengths=(2, 3, 7)):
    makers = [lambda n=n: GymCounter(n) for n in lengths]
    return GymWrapper(SyncVectorEnv(makers, copy=False, autoreset_mode=mode))


ENVS = {
    **{mode.value: lambda mode=mode: counters(mode) for mode in AutoresetMode},
    "cartpole": lambda: GymEnv("CartPole-v1", num_envs=3),
    "pendulum": lambda: GymEnv("Pendulum-v1", num_envs=3, max_episode_steps=7),
    "serial": lambda: SerialEnv(3, Counter),
}


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize("steps", [1, 11])
@pytest.mark.parametrize("arrays", [True, False])
def test_batches_equal_a_plain_rollout_of_the_same_actions(name, steps, arrays):
    env, twin = ENVS[name](), ENVS[name]()
    env.set_seed(3), twin.set_seed(3)
    module = policy_for(env, distribution="tanh-normal", normalize_observations=True)
    module.update_statistics(env.observation_spec.rand(9).apply(lambda x: x.clamp(-3, 3)))
    calls = []
    if not arrays:  # a hook must be heard, so it turns the NumPy path off
        module.register_forward_hook(lambda *_: calls.append(1))
    data = torch.cat(collect(Collector(env, module, steps=steps), 33 // steps), 1)
    assert len(calls) == (0 if arrays else 33)
    actions = iter(data["action"].unbind(1))
    expected = rollout(
        twin, 33, lambda td: td.set("action", next(actions)), break_when_any_done=False
    )
    for key, value in expected.items(True, True):
        assert torch.equal(data[key], value), key
    assert_close(data["action_log_prob"], module.get_dist(data).log_prob(data["action"]))

    ids = data["collector", "traj_ids"]
    assert torch.equal(ids[:, 1:] != ids[:, :-1], data["is_init"][:, 1:, 0])
    assert len(ids.unique()) == data["is_init"].sum()


def test_the_numpy_path_is_taken_unless_a_subclass_changes_the_step(monkeypatch):
    class Doubled(GymWrapper):
        def step(self, td):
            td = super().step(td)
            return td.set(("next", "reward"), td["next", "reward"] * 0 + 2)

    calls, act = [], Actor.forward
    monkeypatch.setattr(Actor, "forward", lambda self, td: calls.append(1) or act(self, td))
    for wrapper, forwards in ((GymWrapper, 1), (Doubled, 10)):
        env = wrapper(SyncVectorEnv([GymCounter] * 2))
        calls.clear()
        batch = next(iter(Collector(env, policy_for(env), steps=10)))
        assert len(calls) == forwards
    assert (batch["next", "reward"] == 2).all()


@pytest.mark.parametrize("name", ["cartpole", "serial"])
def test_buffers_are_allocated_once_and_new_weights_act_at_once(name):
    env = ENVS[name]()
    module = policy_for(env)
    batches = iter(Collector(env, module, steps=5))
    first = next(batches)
    pointers = {key: x.data_ptr() for key, x in first.exclude("collector").items(True, True)}
    first["advantage"] = torch.zeros(3, 5, 1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    second = next(batches).exclude("collector")
    assert {key: x.data_ptr() for key, x in second.items(True, True)} == pointers
    assert not second["logits"].any()
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_whole_episodes(mode):
    env = counters(mode)
    for batch in collect(EpisodeCollector(env, policy_for(env), steps=5), 2):
        real = batch["mask"][..., 0]
        assert real.sum(1).tolist() == [2, 3, 5]
        assert batch["observation"][..., 0][real].tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3, 4]
        assert batch["next", "done"][real].flatten().nonzero().flatten().tolist() == [1, 4, 9]
        assert batch["next", "truncated"][2, 4]
    assert next(iter(EpisodeCollector(env, policy_for(env)))).shape == (3, 7)


@given(steps=st.integers(1, 9), mode=st.sampled_from(AutoresetMode), with_ids=st.booleans())
def test_returns_and_frames_equal_a_loop(steps, mode, with_ids):
    env, running = counters(mode), [0.0] * 3
    returns = Returns(env)
    for batch in collect(Collector(env, policy_for(env), steps=steps), 5):
        frames, ended = 0, []
        for row in range(3):
            for step in (x for x in batch[row] if x.get("mask", True)):
                frames, running[row] = frames + 1, running[row] + step["next", "reward"].item()
                if step["next", "done"]:
                    ended, running[row] = [*ended, running[row]], 0.0
        counted, metrics = returns.add(batch if with_ids else batch.exclude("collector"))
        assert (counted, metrics["episodes"]) == (frames, len(ended))
        assert metrics.get("return_mean") == (
            pytest.approx(sum(ended) / len(ended)) if ended else None
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda td: td.set("reward", td["reward"][0]),
            r"'next.reward' .* \[2\], expected .* \[2, 1\]",
        ),
        (lambda td: td.set("reward", td["reward"].long()), "expected floating point"),
        (lambda td: td.exclude("truncated"), "no entry 'next.truncated'"),
        (lambda td: td.set("observation", td["observation"].long()), "expected torch.float32"),
    ],
)
def test_an_env_that_breaks_the_layout_is_named(change, message):
    class Faulty(Counter):
        def step(self, td):
            return TensorDict({**td, "next": change(super().step(td)["next"])})

    env = SerialEnv(2, Faulty)
    with pytest.raises(UsageError, match=message):
        next(iter(Collector(env, policy_for(env))))


def test_a_batch_larger_than_memory_is_refused():
    env = SerialEnv(2, Counter)
    module = policy_for(env)
    env.observation_spec = type(env.observation_spec)(observation=Unbounded((2, 10**9)), shape=2)
    with pytest.raises(UsageError, match=r"lower env\.num_envs or collector\.steps"):
        Collector(env, module, steps=10_000)
