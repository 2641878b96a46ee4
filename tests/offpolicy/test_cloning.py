"""Recording a policy's episodes, cloning them, and going on from the clone."""

import math
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import torch
from device_recipes import RECIPES
from minari.data_collector import EpisodeBuffer
from offpolicy_buffers import buffer
from runs import TINY, assert_same_run, weights
from tensordict import TensorDict
from thorough import few
from torch.testing import assert_close

import rl_train
from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_core.nn import ActorCritic
from rl_offpolicy import BCLoss, DeterministicActorCritic, StochasticActorCritic, load_dataset

SEEN = Composite(observation=Unbounded(2))


def loaded(dataset):
    load_dataset(dataset, replay := buffer(5000))
    return replay[:]


def demonstrations(task):
    """An expert's first steps in one of the two-step tasks, with nothing else."""
    cue = torch.randint(2, (1000,)) * 2.0 - 1
    rows = TensorDict(observation=torch.stack([cue, 0 * cue], -1), batch_size=1000)
    rows["action"] = (4 + cue)[:, None] if task == "Aim" else (1 + cue).long()
    if task == "Pick":
        rows["action_mask"] = torch.tensor([True, False, True]).expand(1000, -1)
    (replay := buffer(1000)).extend(rows)
    replay.save("expert")
    return rows


def cloning(task, module, **more):
    return {
        "frames": 128,
        "env": {"name": f"offpolicy_envs:{task}"},
        "module": {"name": module, "hidden": [16]},
        "loss": {"name": "bc"},
        "buffer": {"batch_size": 32},
        "learner": {"dataset": "expert", "learning_rate": 0.02},
    } | more


STARTS = [
    ("Pick", "actor-critic", "ppo-clip"),
    ("Aim", "actor-critic", "ppo-clip"),
    ("Aim", "stochastic-actor-critic", "sac"),
    ("Pick", "stochastic-actor-critic", "sac"),
    ("Aim", "deterministic-actor-critic", "td3"),
]


@pytest.mark.parametrize(("task", "module", "loss"), few(STARTS, *STARTS[:3]))
def test_observations_and_actions_alone_give_a_policy_to_start_from(task, module, loss):
    demonstrations(task)
    recipe = cloning(task, module)
    recipe["learner"]["updates_per_frame"] = 0.5
    clone = rl_train.train(recipe, out="clone", quiet=True)
    assert rl_train.evaluate(clone, episodes=20)["return_mean"] > 0.85  # by chance, 0.5 or -0.25
    onward = {key: recipe[key] for key in ("env", "module")} | {"loss": {"name": loss}}
    with rl_train.Trainer(onward | {"init_from": "clone"}, quiet=True) as trainer:
        assert_close(dict(trainer.run.components["module"].state_dict()), weights("clone"))
        assert trainer.step()["return_mean"] > 0.6  # with no random warm-up


def test_a_clone_of_another_module_is_refused_with_the_remedy():
    demonstrations("Aim")
    recipe = cloning("Aim", "actor-critic")
    rl_train.train(recipe, out="clone", quiet=True)
    onward = {"env": recipe["env"], "loss": {"name": "sac"}, "init_from": "clone"}
    with pytest.raises(
        UsageError, match=r"clone was trained with module.name = 'actor-critic', not 'stoch"
    ):
        rl_train.train(onward, quiet=True)
    alike = {"module": {"hidden": [16], "activation": "tanh"}}
    with pytest.raises(UsageError, match=r"module.name = 'actor-critic', not '[\w-]+'$"):
        rl_train.train(onward | alike, quiet=True)


def test_the_normaliser_is_the_datasets_and_a_run_resumes_and_compiles(graphs):
    rows, recipe = demonstrations("Aim"), cloning("Aim", "actor-critic")
    recipe["module"] |= {"normalize_observations": True, "shared": [8]}
    recipe["learner"]["updates_per_frame"] = 0.1
    rl_train.train(recipe, out="whole", quiet=True)
    moments = "actor_network.encoder.0.parts.0.moments"
    assert weights("whole")[f"{moments}.count"] == 1000
    assert_close(weights("whole")[f"{moments}.mean"], rows["observation"].mean(0))
    rl_train.train(recipe | {"frames": 64}, out="parts", quiet=True)
    assert_same_run("whole", rl_train.resume("parts", frames=128, quiet=True))
    rl_train.train(recipe | {"compile": True}, out="compiled", quiet=True)
    assert "the update" in " ".join(graphs)


def test_worked_losses():
    actor = ActorCritic(SEEN, Categorical(2), hidden=[]).actor_network
    actor.network[0].weight.data.zero_()
    actor.network[0].bias.data = torch.tensor([0.25, 0.75]).log()
    steps = TensorDict(observation=torch.zeros(3, 2), action=torch.tensor([0, 1, 9]), batch_size=3)
    steps["observation"][2] = torch.nan
    steps.update({"mask": torch.tensor([[True], [True], [False]]), "priority_weight": [1.0, 3, 5]})
    out, entropy = (
        BCLoss(actor, entropy_coeff=0.1)(steps),
        -(0.25 * math.log(0.25) + 0.75 * math.log(0.75)),
    )
    expected = {
        "loss_bc": entropy,
        "entropy": entropy,
        "loss_entropy": -entropy / 10,
        "accuracy": 0.75,
        "count": 4,
    }
    assert {key: out[key].item() for key in expected} == pytest.approx(expected)

    actor = DeterministicActorCritic(SEEN, Bounded(0, 4, 2), hidden=[]).actor_network
    actor.network.bias0.data.zero_()
    step = TensorDict(observation=torch.zeros(1, 2), action=torch.tensor([[3.0, 5]]), batch_size=1)
    assert BCLoss(actor)(step)["loss_bc"] == (1 + 9) / 2


def test_actions_on_the_bounds_do_not_drive_a_tanh_flat():
    actor = StochasticActorCritic(SEEN, Bounded(0, 4, 1), hidden=[]).actor_network
    steps = TensorDict(
        observation=torch.zeros(2, 2), action=torch.tensor([[4.0], [5]]), batch_size=2
    )
    actor.network.bias0.data = torch.tensor([math.atanh(0.999), 0])
    BCLoss(actor)(steps)["loss_bc"].backward()
    assert actor.network.bias0.grad[0].abs() < 1e-3


def test_a_minari_dataset_needs_no_rewards(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    observations = np.random.default_rng(0).normal(size=(101, 4)).astype(np.float32)
    episode = EpisodeBuffer(
        observations=observations,
        actions=(observations[:-1, 2] > 0).astype(int),
        rewards=[math.nan] * 100,
        terminations=[False] * 100,
        truncations=[False] * 99 + [True],
        infos={},
    )
    with pytest.warns(UserWarning, match="is set to None|provide"):
        minari.create_dataset_from_buffers("shown-v0", [episode], env=gymnasium.make("CartPole-v1"))
    changes = {"learner.dataset": "shown-v0", "frames": 256}
    assert rl_train.train("cartpole-bc", overrides=changes, quiet=True).metrics["accuracy"] > 0.9
    with pytest.raises(UsageError, match=r"'next.reward' holds NaN"):
        rl_train.train("cartpole-dqn", overrides=changes | {"learner.name": "offline"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss.name": "iql", "module": {}}, """'next.reward' is missing; the loss "bc" learns"""),
        ({"module.name": "recurrent"}, "for a module without memory"),
        ({"module.name": "q-value", "env.name": "offpolicy_envs:Pick"}, "cloning needs a policy"),
        ({"learner.n_steps": 2}, "needs a loss with a gamma"),
    ],
    ids=str,
)
def test_mistakes_are_named(changes, message):
    demonstrations("Aim")
    with pytest.raises(UsageError, match=message):
        rl_train.train(cloning("Aim", "actor-critic"), overrides=changes, quiet=True)


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_a_recording_is_the_evaluations_episodes(mode, cli):
    run = rl_train.train(TINY, overrides={"env.vectorization_mode": mode}, out="run", quiet=True)
    options = {"episodes": 60, "stochastic": True, "max_steps": 25}
    result = rl_train.evaluate(run, record="steps", **options)
    assert result == rl_train.evaluate(run, **options)
    rows = loaded("steps")
    assert len(rows) == round(60 * result["length_mean"]) > 1024
    assert {*rows.keys()} == {"observation", "action", "is_init", "next", "collector"}
    simulator = gymnasium.make("CartPole-v1").unwrapped
    for number in range(60):
        episode = rows[rows["collector", "traj_ids"] == number]
        assert episode["is_init"].flatten().nonzero().tolist() == [[0]]
        assert episode["next", "done"].flatten().nonzero().tolist() == [[len(episode) - 1]]
        assert episode["next", "terminated"][-1] != episode["next", "truncated"][-1]
        simulator.reset()
        simulator.state = episode["observation"][0].double().numpy()
        replayed = [simulator.step(action)[0] for action in episode["action"].tolist()]
        assert_close(
            episode["next", "observation"], torch.tensor(np.array(replayed)), atol=1e-3, rtol=0
        )
    assert rows["next", "truncated"].any()
    assert cli("eval", "run", "--episodes", 2, "--record", "steps").status == 0
    assert loaded("steps")["next", "done"].sum() == 2


def test_recorded_actions_are_those_that_the_env_took():
    changes = {"env": {"id": "Pendulum-v1", "max_episode_steps": 20}, "module.log_std_init": 1.0}
    run = rl_train.train(TINY, overrides=changes, quiet=True)
    rl_train.evaluate(run, episodes=3, stochastic=True, record="steps")
    assert loaded("steps")["action"].abs().max() == 2
    changes = {"learner.dataset": "steps", "frames": 32, "learner.updates_per_frame": 0.1}
    assert (
        rl_train.train("pendulum-iql", overrides=changes, quiet=True).metrics["buffer_size"] == 60
    )


def test_what_cannot_be_recorded_is_refused():
    run = rl_train.train(RECIPES["pettingzoo"] | {"frames": 8}, quiet=True)
    for path, message in [
        ("absent/steps", "a folder that exists"),
        ("runs", "name a file"),
        ("steps", "one agent"),
    ]:
        with pytest.raises(UsageError, match=message):
            rl_train.evaluate(run, record=path)
    assert not Path("steps").exists()
