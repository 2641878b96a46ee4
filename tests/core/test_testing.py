"""Each check, against a component that has that fault."""

import random

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from toys import Counter

import rl_core
from rl_core import Bounded, Categorical, Composite, SerialEnv, Unbounded
from rl_core.nn import ActorCritic
from rl_core.testing import check_env, check_loss, check_module, example_batch
from rl_envs import GymEnv

OBSERVATIONS = Composite(observation=Unbounded(4))


class Clock(Counter):
    """A sound env."""

    def observe(self):
        return torch.tensor([self.count, 0.0])


def env_with(**changes):
    class Faulty(Clock):
        def step(self, td):
            td = super().step(td)
            td["next"].update({key: change(self, td["next"]) for key, change in changes.items()})
            return td

    return Faulty()


class Reuses(Clock):
    buffer = torch.zeros(2)

    def observe(self):
        return self.buffer.copy_(super().observe())


class ClipsInPlace(Clock):
    def step(self, td):
        td["action"].zero_()
        return super().step(td)


class ResetsAll(SerialEnv):
    def reset(self, td=None):
        return super().reset()


class OutOfBounds(Clock):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Bounded(0, 2, 2))


def test_sound_envs_pass():
    for env in (Clock(), SerialEnv(3, Clock), GymEnv("CartPole-v1", num_envs=2)):
        check_env(env)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "no observation_spec.*subclass rl_core.Env"),
        (OutOfBounds, r"'observation' as torch.float32 of shape \[2\] from 0 to 3, but its spec"),
        (lambda: env_with(observation=lambda _, td: td["observation"].double()), "torch.float64"),
        (lambda: env_with(observation=lambda _, td: td["observation"][None]), r"shape \[1, 2\]"),
        (lambda: env_with(reward=lambda _, td: td["reward"][0]), r"finite floats of shape \[1\]"),
        (lambda: env_with(reward=lambda _, td: td["reward"] / 0), "finite floats"),
        (lambda: env_with(done=lambda _, td: td["done"].float()), "make it torch.bool"),
        (lambda: env_with(truncated=lambda _, td: ~td["done"]), r"done = terminated \| truncated"),
        (lambda: env_with(secret=lambda *_: torch.ones(1)), "'secret', which is not declared"),
        (lambda: env_with(reward=lambda *_: torch.rand(1)), "'next.reward' differs.*set_seed"),
        (lambda: env_with(reward=lambda *_: torch.tensor([random.random()])), "set_seed"),
        (Counter, "'observation' differs at step 0.*let reset clear all state"),
        (Reuses, "observation' was changed after.*clone"),
        (ClipsInPlace, "'action' was changed after.*change no input"),
        (lambda: ResetsAll(2, lambda: Clock(9)), "changed 'observation' in other rows.*_reset"),
        (type("Restarts", (Clock,), {"autoreset": True}), "writes no 'mask'"),
    ],
)
def test_faulty_envs(make, message):
    with pytest.raises(AssertionError, match=message):
        check_env(make())


def module_with(after, **attributes):
    class Faulty(ActorCritic):
        def forward(self, td):
            td = super().forward(td)
            after(td)
            return td

    module = Faulty(OBSERVATIONS, Categorical(3))
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x)


def dropout_policy(layer=AlwaysDrops):
    module = ActorCritic(OBSERVATIONS, Categorical(3))
    module.actor_network.network = nn.Sequential(nn.Linear(4, 3), layer())
    return module


BUFFER = torch.zeros(5, 3)
FLAT_CRITIC = TensorDictModule(lambda x: x.sum(-1), ["observation"], ["state_value"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(4, 3), "no in_keys"),
        (lambda: module_with(lambda td: td["observation"].mul_(2)), "changed its input"),
        (lambda: module_with(lambda td: td.set("extra", td["logits"])), "'extra'.*out_keys"),
        (lambda: module_with(lambda td: td.pop("logits")), "did not write 'logits'"),
        (lambda: module_with(lambda td: None, in_keys=[]), "only its in_keys.*observation"),
        (lambda: module_with(lambda td: td["logits"].fill_(torch.nan)), "'logits' holds NaN"),
        (
            lambda: module_with(lambda td: td.set("logits", BUFFER.copy_(td["logits"]))),
            "a second call changed the first call's 'logits'",
        ),
        (lambda: module_with(lambda td: td["action"].add_(3)), "'action' is .* but its spec"),
        (lambda: module_with(lambda td: td["action_log_prob"].exp_()), "ratio would not start"),
        (dropout_policy, "get_dist scores.*would not start at 1"),
        (lambda: ActorCritic(OBSERVATIONS, Categorical(3)).requires_grad_(False), "no gradient"),
        (lambda: module_with(lambda td: None, critic_network=FLAT_CRITIC), "last axis of size 1"),
    ],
)
def test_faulty_modules(make, message):
    with pytest.raises(AssertionError, match=message):
        check_module(make(), OBSERVATIONS, Categorical(3))


def test_a_module_is_checked_in_the_mode_that_it_acts_in():
    check_module(module := dropout_policy(nn.Dropout), OBSERVATIONS, Categorical(3))
    assert all(layer.training for layer in module.modules())


class ValueLoss(nn.Module):
    def __init__(self, critic, fault):
        super().__init__()
        self.critic, self.fault = critic, fault
        if fault == "in_keys":
            self.in_keys = ["observation"]

    def forward(self, td):
        fault, size = self.fault, td.numel()
        real = td.get("mask", torch.ones(*td.shape, 1, dtype=torch.bool))
        if fault == "in place":
            td["value_target"].mul_(2)
        if fault not in ("writes", "ignores mask", "masks outputs"):
            td = td[real[..., 0]]
        error = (
            self.critic(td if fault == "writes" else td.copy())["state_value"] - td["value_target"]
        )
        error = error.where(real, 0) if fault == "masks outputs" else error
        count = size if fault == "count" else real.sum()
        loss = error.square().sum() / (count if fault == "zero" else max(count, 1))
        out = {"loss_value": loss.detach() if fault == "detached" else loss, "count": count}
        if fault in ("attached", "unreduced"):
            out["error" if fault == "attached" else "loss_each"] = error
        return TensorDict(
            {k: x for k, x in out.items() if not k.startswith(fault.removeprefix("no "))}
            if fault.startswith("no ")
            else out
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("none", None),
        ("writes", "changed or added 'state_value'.*td.copy"),
        ("in place", "changed or added 'value_target'"),
        ("detached", "gives no gradient"),
        ("attached", "'error' has a gradient.*detach"),
        ("unreduced", "average it over the real steps"),
        ("no loss", r"no loss_\* entry"),
        ("no count", "no 'count'"),
        ("in_keys", "only its in_keys.*value_target"),
        ("ignores mask", "'loss_value' depends on steps whose 'mask' is false"),
        ("count", "'count' includes"),
        ("masks outputs", "NaN in a masked step.*before the networks run"),
        ("zero", "every step masked"),
    ],
)
def test_faulty_losses(fault, message):
    module = ActorCritic(OBSERVATIONS, Categorical(3))
    loss, batch = ValueLoss(module.critic_network, fault), example_batch(module, OBSERVATIONS)
    if message is None:
        check_loss(loss, batch)
        return
    with pytest.raises(AssertionError, match=message):
        check_loss(loss, batch)


@pytest.mark.parametrize("plugin", [plugin.name for plugin in rl_core.list_plugins()])
def test_all_our_own_components_pass(cli, plugin):
    result = cli("check-plugin", plugin)
    assert result.status == 0, result.out
    skipped = {x.split()[2] for x in result.out.splitlines() if x.startswith("skipped")}
    # These need a user's code, run or data.
    needy = {"batched:", "mujoco:", "tensor-team:", "distill:", "dpo:", "gkd:", "verifiers:"}
    assert skipped <= needy


def test_check_plugin_reports_each_component(cli, install):
    source = """
        from toys import Counter
        def needy(path): ...
        def crashes(): return 1 / 0

        @hookimpl
        def rl_components():
            names = ["Counter", "needy", "crashes", "missing"]
            return [Component("env", name, f"mine:{name}") for name in names]
    """
    install("mine", source)
    result = cli("check-plugin", "mine")
    assert result.status == 1
    assert "FAILED   env Counter: after the same set_seed" in result.out
    assert "skipped  env needy: it needs path" in result.out
    assert "mine.py:5)" in result.out
    assert "0 ok, 0 loaded, 1 skipped, 3 failed" in result.out
    assert "Did you mean 'mine'?" in cli("check-plugin", "mien").err


def test_check_plugin_skips_a_loss_only_if_it_declares_what_the_example_batch_lacks(cli, install):
    source = """
        from rl_objectives import PPOLoss
        class Undeclared(PPOLoss):
            def forward(self, td): return td["next", "info", "cost"]
        class Declared(Undeclared):
            extra_keys = [("next", "info", "cost")]

        @hookimpl
        def rl_components():
            return [Component("loss", name, f"mine:{name}") for name in ("Declared", "Undeclared")]
    """
    install("mine", source)
    out = cli("check-plugin", "mine").out
    assert "skipped  loss Declared: it reads next.info.cost, which the example batch lacks" in out
    assert "FAILED   loss Undeclared: KeyError" in out
