import itertools

import pytest
import torch
from runs import TINY, untimed
from tensordict import TensorDict
from torch import nn
from toys import Recall

import rl_train
from rl_core import SerialEnv, rollout
from rl_core.nn import Memory, RecurrentActorCritic
from rl_core.testing import check_module
from rl_envs import GymEnv
from rl_objectives import GAE, A2CLoss, ClipPPOLoss
from rl_train import Collector


def setting(mode=None, **options):
    env = GymEnv("CartPole-v1", num_envs=3, vectorization_mode=mode, max_episode_steps=11)
    env.set_seed(0)
    module = RecurrentActorCritic(env.observation_spec, env.action_spec, state_size=8, **options)
    nn.init.normal_(module.actor_network.network[-1].weight)
    return env, module


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_the_state_is_torchs_over_each_episode_across_batches(mode, memory):
    env, module = setting(mode, memory=memory)
    batches = [batch.clone() for batch in itertools.islice(Collector(env, module, steps=7), 4)]
    steps = torch.cat(batches, 1).reshape(-1)
    steps = steps[steps["mask"][:, 0]] if "mask" in steps else steps
    oracle = getattr(nn, memory.upper())(4, 8)
    oracle.load_state_dict(
        {f"{k}_l0": x for k, x in module.actor_network.encoder.cell.state_dict().items()}
    )
    ids = steps["collector", "traj_ids"]
    assert len(ids.unique()) > 6
    for id in ids.unique():
        episode = steps[ids == id]
        assert not episode["recurrent_state"][0].any()
        outputs, last = oracle(episode["observation"])
        states = episode["next", "recurrent_state"]
        torch.testing.assert_close(states[:, :8], outputs)
        torch.testing.assert_close(states[-1], torch.cat([*last]).flatten())


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_training_scores_what_acting_did_and_bootstraps_with_the_episodes_own_memory(mode, memory):
    env, module = setting(mode, shared=[8], memory=memory)
    batches = iter(Collector(env, module, steps=17))
    next(batches)
    batch = GAE(value_network=module.critic_network)(next(batches))
    out = ClipPPOLoss(module.actor_network, module.critic_network)(batch)
    assert out["kl"].abs() < 1e-9
    real = batch.get("mask", torch.ones(3, 17, 1, dtype=torch.bool))
    going = (real & ~batch["next", "done"])[:, :-1]
    values = batch["state_value"], batch["next", "state_value"]
    torch.testing.assert_close(values[1][:, :-1][going], values[0][:, 1:][going])
    cut = batch[(batch["next", "truncated"] & real)[..., 0]]["next"]
    assert len(cut)
    forgetful = module.critic_network(cut.select("observation"))["state_value"]
    assert not torch.allclose(cut["state_value"], forgetful)


def test_gradients_reach_back_through_an_episode_and_no_further():
    env = GymEnv("toys:Recall", num_envs=1, delay=2)
    module = RecurrentActorCritic(env.observation_spec, env.action_spec)
    with torch.no_grad():
        batch = rollout(env, 6, module, break_when_any_done=False)
    batch["advantage"] = torch.tensor([0.0, 0, 0, 0, 0, 1]).view(1, 6, 1)
    batch["observation"].requires_grad_()
    A2CLoss(module.actor_network, entropy_bonus=False)(batch)["loss_objective"].backward()
    assert batch["observation"].grad[0].any(-1).tolist() == [False] * 3 + [True] * 3


def test_it_keeps_the_protocol_with_and_without_a_batch_axis():
    for env in (GymEnv("Pendulum-v1"), SerialEnv(2, lambda: GymEnv("Pendulum-v1"))):
        module = RecurrentActorCritic(env.observation_spec, env.action_spec)
        check_module(module, env.observation_spec, env.action_spec)
        steps = rollout(env, 4, module)
        assert torch.equal(
            steps["recurrent_state"][..., 1:, :], steps["next", "recurrent_state"][..., :-1, :]
        )


def test_it_solves_a_memory_task_that_the_feed_forward_one_cannot():
    recipe = {
        "frames": 12_000,
        "env": {"id": "toys:Recall", "num_envs": 32},
        "loss": {"normalize_advantage": True},
        "collector": {"steps": 12},  # so that episodes straddle batches
        "learner": {"minibatch_size": 192, "learning_rate": 3e-3},
    }
    forgetful = rl_train.train(recipe, quiet=True)
    assert rl_train.evaluate(forgetful, episodes=200)["return_mean"] < 0.62
    run = rl_train.train(recipe | {"module": {"name": "recurrent"}}, quiet=True)
    assert rl_train.evaluate(run, episodes=200)["return_mean"] == 1

    policy, env = rl_train.load_policy(run), Recall()
    program = torch.export.load(rl_train.export(run, "recall.pt2")).module()
    for seed in range(6):
        observation, state, exported = env.reset(seed=seed)[0], None, torch.zeros(1, 64)
        for _ in range(5):
            action, state = policy(observation, state)
            same, exported = program(torch.from_numpy(observation)[None], exported)
            observation, reward, *_ = env.step(action)
        assert (reward, same.item()) == (1, action)


@pytest.mark.parametrize("loss", ["ppo-clip", "ppo-kl", "a2c", "grpo"])
def test_every_kind_of_loss_trains_it_and_a_resume_is_exact(loss, tmp_path):
    recipe = {**TINY, "module": {"name": "recurrent", "state_size": 8}, "loss": {"name": loss}}
    recipe["learner"] = {} if loss == "a2c" else recipe["learner"]
    rl_train.train(recipe, out="whole", quiet=True)
    rl_train.train(recipe | {"frames": 100}, out="parts", quiet=True)
    rl_train.resume("parts", frames=256, quiet=True)
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")


@pytest.mark.parametrize(("batch", "agents"), [((3, 7), ()), ((2, 5), (3,)), ((2, 1), ())])
@pytest.mark.parametrize(("cell", "width"), [("gru", 5), ("lstm", 10)])
def test_the_gradients_through_time_are_autograds(batch, agents, cell, width):
    def encoder(td):
        return td["observation"]

    encoder.in_keys = ["observation"]
    memory, shape = Memory(encoder, 4, 5, masked=bool(agents), cell=cell), (*batch, *agents)
    memory.double()
    for weight in memory.parameters():
        weight.data.normal_()
    seen, state = (torch.randn(*shape, size).double().requires_grad_() for size in (4, width))
    flags = {"is_init": torch.rand(*batch, 1) < 0.3, "mask": torch.rand(*shape, 1) < 0.8}
    td = TensorDict({"observation": seen, "recurrent_state": state, **flags}, batch)
    weights, results, calls = torch.randn(*shape, 5).double(), [], []
    for _ in range(2):
        states = memory.unroll(td)
        grads = torch.autograd.grad(states, [seen, state, *memory.parameters()], weights)
        results.append((states, grads))
        memory.cell.register_forward_hook(lambda *_: calls.append(1))  # so it is called plainly
    torch.testing.assert_close(*results)
    assert len(calls) == batch[1]
    carried = state[:, 0]
    for time, step in enumerate(td.unbind(1)):
        torch.testing.assert_close(
            memory.step(step.set("recurrent_state", carried)), states[:, time]
        )
        carried = step["next", "recurrent_state"]
