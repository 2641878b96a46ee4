"""`learner.desired_kl`, against rsl_rl."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from runs import TINY, assert_same_run, rows, untimed, weights
from tensordict import TensorDict

import rl_train
from rl_bench._rows import robots
from rl_bench._rows.tracking import Tracking
from rl_core import UsageError
from rl_core.nn import ActorCritic
from rl_envs import BatchedEnv
from rl_objectives import GAE, ClipPPOLoss

ADAPTIVE = {"learner.desired_kl": 0.01, "learner.learning_rate": 1e-3}


def test_the_rate_follows_the_rule_at_each_minibatch():
    """With plain SGD on a loss of gradient 1, the weight falls by the sum of the rates."""
    kls = [0.0, 0.004, 0.004, 0.01, 0.021, *[0.0] * 7, 0.5, *[0.5] * 19]
    rates = [1e-3, 1.5e-3, 2.25e-3, 2.25e-3, 1.5e-3]
    rates += [min(1.5e-3 * 1.5**i, 1e-2) for i in range(1, 8)]
    rates += [max(1e-2 / 1.5**i, 1e-5) for i in range(1, 21)]

    class Scripted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.kls, self.seen = torch.nn.Parameter(torch.zeros(())), iter(kls), []

        def forward(self, td):
            self.seen.append(self.weight.item())
            return TensorDict(loss_x=self.weight * 1, kl=next(self.kls))

    loss = Scripted()
    learner = rl_train.OnPolicyLearner(
        loss,
        lambda batch: batch,
        epochs=len(kls),
        desired_kl=0.01,
        make_optimizer=lambda *x: rl_train.TorchOptimizer(torch.optim.SGD(*x), max_grad_norm=None),
    )
    metrics = learner.update(TensorDict(x=torch.zeros(1, 1), batch_size=[1, 1]))
    steps = [x - y for x, y in itertools.pairwise([*loss.seen, loss.weight.item()])]
    assert steps == pytest.approx(rates, abs=2e-8)
    assert metrics["learning_rate"] == pytest.approx(1e-5)


def test_compiled_it_is_the_same(graphs):
    changes = {"learner.desired_kl": 3e-4, "learner.target_kl": 1e-3}
    eager = rl_train.train(TINY, overrides=ADAPTIVE | changes)
    compiled = rl_train.train(TINY, overrides=ADAPTIVE | changes | {"compile": True})
    assert graphs.count("the update") == 1
    assert len({row["learning_rate"] for row in rows(eager)}) > 1
    for one, other in zip(untimed(eager), untimed(compiled), strict=True):
        assert one["learning_rate"] == pytest.approx(other["learning_rate"])
    torch.testing.assert_close(weights(eager), weights(compiled), atol=1e-4, rtol=1e-4)


def test_it_goes_on_across_a_resume_unless_a_new_rate_is_given():
    whole = rl_train.train(TINY, overrides=ADAPTIVE)
    half = rl_train.train(TINY, overrides=ADAPTIVE | {"frames": 128})
    assert_same_run(whole, rl_train.resume(half, frames=256))
    changes = {"learner.learning_rate": 2e-5, "learner.epochs": 1}
    run = rl_train.resume(half, frames=320, overrides=changes)
    assert run.metrics["learning_rate"] == pytest.approx(3e-5)  # raised for the second minibatch


def test_the_default_rate_then_has_no_schedule_and_the_deviation_is_logged():
    changes = {"learner.desired_kl": 0.01, "frames": 1, "module.log_std_init": -1}
    run = rl_train.train("Pendulum-v1", overrides=changes)
    assert run.recipe["optimizer"]["schedule"] == "constant"
    assert run.metrics["action_std"] == pytest.approx(0.36788, abs=1e-5)


def test_one_update_for_each_batch_is_refused():
    changes = ADAPTIVE | {"learner.epochs": 1, "learner.minibatch_size": 64}
    with pytest.raises(UsageError, match="several updates on each batch"):
        rl_train.train(TINY, overrides=changes)


def test_a_batch_of_ppo_gives_rsl_rls_weights():
    """With time-outs, a privileged critic and a falling rate. Each epoch is one minibatch."""

    def simulator(num_envs):
        torch.manual_seed(1)
        made = Tracking(num_envs)
        made.max_episode_length = 10
        return made

    env = BatchedEnv(simulator, num_envs=16)
    settings = robots.recipe(16, [8])
    module = ActorCritic(env.observation_spec, env.action_spec, **settings["module"])
    runner = robots.rsl_rl_runner(simulator(16), [8], std_type="log")
    theirs = runner.alg
    theirs.num_mini_batches, theirs.max_grad_norm, theirs.learning_rate = 1, 1e9, 0.01
    theirs.optimizer.param_groups[0]["lr"], theirs.desired_kl = 0.01, 0.002
    networks = [module.actor_network.network, module.critic_network.network]
    for ours, other in zip(networks, (theirs.actor, theirs.critic), strict=True):
        ours.load_state_dict(other.mlp.state_dict())
    torch.manual_seed(2)
    runner.learn(1)

    torch.manual_seed(2)
    batch = next(iter(rl_train.Collector(env, module, steps=robots.STEPS)))
    loss = ClipPPOLoss(
        module.actor_network, module.critic_network, normalize_advantage=True, **settings["loss"]
    )
    metrics = rl_train.OnPolicyLearner(
        loss,
        GAE(value_network=module.critic_network),
        **{"epochs": 5, "minibatch_size": None, "learning_rate": 0.01, "desired_kl": 0.002},
        make_optimizer=functools.partial(rl_train.Adam, max_grad_norm=None, eps=1e-8),
    ).update(batch)
    assert batch["next", "truncated"].any()
    assert metrics["learning_rate"] == pytest.approx(theirs.learning_rate)
    assert theirs.learning_rate < 0.005
    for ours, other in zip(networks, (theirs.actor, theirs.critic), strict=True):
        torch.testing.assert_close(ours.state_dict(), other.mlp.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_returns_match_rsl_rls_with_the_same_settings():
    """This is the comparison of the benchmarks' page."""
    envs, hidden, batches, seeds = 256, [128] * 3, 150, 3

    def score(act):
        torch.manual_seed(123)
        simulator, total, going = Tracking(1000), 0, torch.ones(1000, dtype=torch.bool)
        for _ in range(simulator.max_episode_length):
            _, reward, done, _ = simulator.step(act(simulator.get_observations()).detach())
            total, going = total + reward * going, going & ~done
        return total.mean().item()

    scores = SimpleNamespace(ours=[], theirs=[])
    for seed in range(seeds):
        recipe = robots.recipe(envs, hidden) | {
            "frames": envs * robots.STEPS * batches,
            "compile": True,
        }
        scores.ours.append(score(rl_train.load_policy(rl_train.train(recipe, seed=seed))))
        torch.manual_seed(seed)
        runner = robots.rsl_rl_runner(Tracking(envs), hidden)
        runner.learn(batches)
        scores.theirs.append(score(runner.get_inference_policy()))
    print(scores)
    assert min(scores.theirs) > 1.2 * score(lambda _: torch.zeros(1000, 12))
    assert sum(scores.ours) > 0.98 * sum(scores.theirs)
