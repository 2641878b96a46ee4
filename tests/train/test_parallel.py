"""Workers give what one process does."""

import copy
import itertools
import time
from pathlib import Path

import pytest
import torch
from runs import TINY, rows, untimed
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from toy_teams import Skirmish
from toys import Counter

import rl_train
from rl_core import SerialEnv, UsageError, rollout
from rl_core.nn import ActorCritic
from rl_core.testing import check_env
from rl_envs import CatFrames, GymEnv, RewardClipping, TransformedEnv
from rl_envs_llm import LLMHashingEnv
from rl_marl import PettingZooEnv, PettingZooWrapper, VmasEnv
from rl_train import Collector, MultiAsyncCollector, MultiSyncCollector, ParallelEnv

ENVS = {
    "cartpole": lambda: GymEnv("CartPole-v1"),
    "batched": lambda: GymEnv("Pendulum-v1", num_envs=2, max_episode_steps=7),
    "autoreset": lambda: GymEnv("CartPole-v1", num_envs=2),
    "nested": lambda: GymEnv("toys:Match", kind="mixed"),
    "masked": lambda: GymEnv("masked:InInfo"),
    "transformed": lambda: TransformedEnv(
        GymEnv("CartPole-v1"), [CatFrames(2), RewardClipping(0, 0.5)]
    ),
    "plain": Counter,
    "skirmish": lambda: PettingZooWrapper(Skirmish()),
    "mpe": lambda: PettingZooEnv("mpe2.simple_speaker_listener_v4", max_cycles=6),
    "vmas": lambda: VmasEnv("navigation", num_envs=2, max_steps=6),
}


def assert_same(one, other):
    assert one.batch_size == other.batch_size
    assert set(one.keys(True, True)) == set(other.keys(True, True))
    for key, value in one.items(True):
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(value, other[key], rtol=0, atol=0)
        else:
            assert value.batch_size == other[key].batch_size


def play(env, steps=30, **options):
    env.set_seed(3)
    torch.manual_seed(0)
    return rollout(env, steps, break_when_any_done=False, **options)


@pytest.mark.parametrize("name", ENVS)
def test_parallel_equals_serial(name):
    parallel = ParallelEnv(3, ENVS[name])
    assert_same(play(parallel), play(SerialEnv(3, ENVS[name])))
    if name != "plain":  # which counts its episodes across seeds
        check_env(parallel, steps=8)
    parallel.close()


def test_concatenated_shares_of_any_size_equal_one_batch():
    def make(rows):
        return GymEnv("CartPole-v1", num_envs=rows, vectorization_mode="sync")

    parallel = ParallelEnv(2, [lambda: make(3), lambda: make(2)], concatenate=True)
    assert_same(play(parallel), play(make(5)))


def test_entries_that_fit_no_spec_get_through():
    start = TensorDict(observation=torch.tensor([[1, 2], [3, 4]]), batch_size=[2])
    envs = [kind(2, lambda: LLMHashingEnv(9)) for kind in (ParallelEnv, SerialEnv)]
    ends = [play(env, 3, tensordict=start.clone())[:, -1]["next"] for env in envs]
    assert ends[0]["observation"].shape == (2, 5)
    assert torch.equal(ends[0]["hashing"], ends[1]["hashing"])


def test_an_action_keeps_its_own_dtype_and_a_wrong_shape_is_named():
    env = ParallelEnv(2, Counter)
    td = env.step(env.reset().set("action", torch.tensor([0.25, 0.5])))
    assert td["next", "reward"].tolist() == [[0.25], [0.5]]
    with pytest.raises(UsageError, match=r"env 1 has .* but env 0 has"):
        ParallelEnv(2, [Counter, ENVS["cartpole"]])
    with pytest.raises(UsageError, match=r"'action' has shape \[3\], expected \[2\]"):
        ParallelEnv(2, ENVS["cartpole"]).array_step(torch.zeros(3).long().numpy())


class Lean(nn.Module):
    """Pushes the way that the pole leans, times a weight."""

    in_keys, out_keys = ("observation",), ("action",)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, td):
        return td.set("action", (td["observation"][..., 2] * self.weight > 0).long())


def cartpoles(rows=2):
    return GymEnv("CartPole-v1", num_envs=rows, vectorization_mode="sync")


def test_serial_parallel_and_synchronous_collection_give_the_same_transitions():
    envs = [SerialEnv(4, ENVS["cartpole"]), ParallelEnv(4, ENVS["cartpole"])]
    workers = MultiSyncCollector(cartpoles, Lean(), num_workers=2, steps=50)
    for each in (*envs, workers):
        each.set_seed(5)
    collectors = [*(Collector(env, Lean(), steps=50) for env in envs), workers]
    serial, parallel, synchronous = (
        torch.cat([batch.clone() for batch in itertools.islice(x, 3)], 1) for x in collectors
    )
    assert serial["next", "done"].sum() > 8
    assert_same(serial, parallel)
    assert_same(serial.exclude("collector"), synchronous.exclude("collector"))
    ids = torch.stack([x["collector", "traj_ids"].flatten() for x in (serial, synchronous)])
    assert len(ids[0].unique()) == len(ids[1].unique()) == ids.unique(dim=1).shape[1]


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_every_worker_acts_on_the_new_weights(kind):
    module = Lean()
    collector = kind(cartpoles, module, num_workers=3, steps=30)
    batches = iter(collector)
    assert next(batches)["action"].any()
    module.weight.data.zero_()
    for _ in range(getattr(collector, "max_lag", 0)):
        next(batches)
    workers = set()
    for batch in itertools.islice(batches, 12):
        assert not batch["action"].any()
        workers |= {*(batch["collector", "traj_ids"] % 3).unique().tolist()}
    assert workers == {0, 1, 2}


def test_unseeded_workers_differ_and_a_lazy_policy_is_the_same_in_all():
    module = ActorCritic(Counter().observation_spec, Counter().action_spec)
    actions = next(iter(MultiSyncCollector(lambda: SerialEnv(1, Counter), module)))["action"]
    assert not torch.equal(*actions)

    lazy = TensorDictModule(nn.LazyLinear(1), ["observation"], ["action"])
    batch = next(iter(MultiSyncCollector(lambda: GymEnv("Pendulum-v1", num_envs=1), lazy)))
    torch.testing.assert_close(batch["action"], lazy(batch.select("observation"))["action"])


class Stamp(Lean):
    def forward(self, td):
        td["action"] = torch.zeros(td.batch_size, dtype=torch.int64)
        return td.set("version", self.weight.expand(td.batch_size).clone())


@pytest.mark.parametrize("max_lag", [0, 1, 3, 6])
def test_the_lag_is_bounded_and_truly_reported_even_with_a_slow_worker(max_lag):
    class Slow(Counter):
        def step(self, td):
            time.sleep(0.02 if self.seed == 0 else 0)
            return super().step(td)

    module = Stamp()
    collector = MultiAsyncCollector(
        lambda: SerialEnv(1, Slow), module, num_workers=3, steps=2, max_lag=max_lag
    )
    collector.set_seed(0)
    lags, steps = [], {0: [], 1: [], 2: []}
    for batch in itertools.islice(collector, 40):
        kept = batch.clone()
        time.sleep(0.002)
        assert_same(batch, kept)  # the workers have gone on, in other memory
        assert ((module.weight - batch["version"]) == collector.metrics["policy_lag"]).all()
        lags.append(collector.metrics["policy_lag"])
        steps[int(batch["collector", "traj_ids"][0, 0]) % 3] += batch["observation"][0].tolist()
        module.weight.data += 1
    assert max(lags) <= max_lag
    assert (max(lags) > 0) == (max_lag > 0)
    for seen in steps.values():  # no worker starves, and no step is lost
        assert seen
        assert seen == [[i % 3, i // 3] for i in range(len(seen))]


def test_a_recipe_trains_alike_with_and_without_workers(tmp_path):
    recipe = copy.deepcopy(TINY) | {"eval_frames": 128, "eval_episodes": 3}
    recipe["env"] |= {"vectorization_mode": "sync", "transforms": [{"name": "frame-stack", "N": 2}]}
    rl_train.train(recipe, out="alone", quiet=True)
    run = rl_train.train(recipe, out="shared", overrides={"env.num_workers": 3}, quiet=True)
    assert isinstance(run.components["env"], ParallelEnv)
    assert untimed(tmp_path / "shared") == untimed(tmp_path / "alone")


@pytest.mark.parametrize(
    "changes",
    [
        {"env.num_workers": 2},
        {"env": {"name": "toys:SavedCounter", "num_envs": 4, "num_workers": 2}},
        {"collector.name": "sync", "module.normalize_observations": True},
        {"collector.name": "sync", "module.name": "recurrent"},
    ],
)
def test_a_resume_with_workers_is_exact(changes, tmp_path):
    rl_train.train(TINY | {"frames": 500}, out="whole", overrides=changes, quiet=True)
    rl_train.train(TINY | {"frames": 200}, out="parts", overrides=changes, quiet=True)
    rl_train.resume("parts", frames=500, quiet=True)
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")


@pytest.mark.parametrize(
    "changes", [{"env.num_workers": 2}, {"collector.name": "sync"}, {"collector.name": "async"}]
)
def test_teams_train_with_workers(changes, tmp_path):
    changes = changes | {"frames": 200, "env.num_envs": 2, "collector.steps": 25}
    rl_train.train("mpe-speaker-listener-mappo", out="run", overrides=changes, quiet=True)
    assert all(
        row["length_mean"] == 25 and row["listener/updates"] for row in rows(tmp_path / "run")
    )


def test_the_asynchronous_collector_solves_a_task_with_v_trace(tmp_path, caplog):
    recipe = {
        "frames": 8000,
        "env": {"id": "toys:Match"},
        "loss": {"name": "a2c"},
        "collector": {"name": "async", "steps": 8},
        "learner": {"learning_rate": 3e-3},
    }
    run = rl_train.train(recipe, out="run", quiet=True)
    assert run.recipe["estimator"]["name"] == "vtrace"
    assert 0 < max(row["policy_lag"] for row in rows(tmp_path / "run")) <= 4
    assert rl_train.evaluate(run)["return_mean"] == 2
    assert rl_train.resume(run, frames=8100, quiet=True).frames >= 8100
    assert "episodes start afresh" in caplog.text


def test_a_spawned_worker_finds_the_users_own_files():
    Path("mine.py").write_text(
        "import toys, rl_core.nn\nclass Env(toys.Counter): pass\n"
        "class Net(rl_core.nn.ActorCritic): pass\n"
    )
    changes = {
        "env": {"name": "mine.py:Env", "num_envs": 2},
        "module": {"name": "mine.py:Net"},
        "collector": {"name": "sync", "num_workers": 1, "mp_start_method": "spawn"},
    }
    assert rl_train.train(TINY | changes, quiet=True).metrics["length_mean"] == 3


def test_pong_runs_on_real_frames():
    changes = {"frames": 32, "env.num_envs": 2, "collector.steps": 16, "device": "cpu"}
    run = rl_train.train("pong-ppo", overrides=changes, quiet=True)
    assert run.components["env"].observation_spec["observation"].shape == (2, 84, 84, 4)
    assert run.metrics["updates"] == 3
