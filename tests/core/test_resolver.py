"""Filling parameters by name, in recipes and in `check-plugin` alike."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from runs import TINY

import rl_train
from rl_core import Options, optional
from rl_objectives import ClipPPOLoss

PLUGIN = """
    from rl_core.nn import ActorCritic
    from rl_objectives import ClipPPOLoss

    class Grouped(ActorCritic):
        provides = ("width", "depth")
        width = depth = 9

        def __init__(
            self, observation_spec, action_spec, groups: int = 1, env: str = "plain",
            loss: float | None = None, rank: int = 8, seed: int = 99, compile: bool = True,
        ):
            assert (groups, env, loss, rank, seed, compile) == (1, "plain", None, 8, 0, False)
            super().__init__(observation_spec, action_spec)

    class Asking(ClipPPOLoss):
        def __init__(
            self, *args, groups=None, module=None, width: int | None = None, depth: int = 2, **rest
        ):
            assert (list(groups), type(module), width, depth) == ([()], Grouped, 9, 2)
            super().__init__(*args, **rest)
            assert self.critic_network is module.critic_network

    @hookimpl
    def rl_components():
        return [
            Component("module", "grouped", "mine:Grouped"),
            Component("loss", "asking", "mine:Asking", example={"module": {"name": "grouped"}}),
        ]
"""


def test_a_plain_option_with_a_default_is_never_filled(install, cli):
    install("mine", PLUGIN)
    run = rl_train.train({**TINY, "module": {"name": "grouped"}, "loss": {"name": "asking"}})
    assert (run.recipe["module"]["groups"], run.recipe["loss"]["depth"]) == (1, 2)
    assert "2 ok, 0 loaded, 0 skipped, 0 failed" in cli("check-plugin", "mine").out


@pytest.mark.parametrize(
    ("bound", "status"),
    [
        (">=0.1", "ok"),
        (">=0.1,<99", "ok"),
        (">=0.1,<0.1.1", "incompatible"),
        ("==0.0.*", "incompatible"),
        ("~=99.0", "incompatible"),
        ("==99.*", "incompatible"),
        (">99,<100", "incompatible"),
    ],
)
def test_a_core_outside_its_bounds_switches_a_plugin_off(install, cli, bound, status):
    install("mine", "@hookimpl\ndef rl_components(): return []", requires=f"rl-core{bound}")
    plugins = json.loads(cli("list-plugins", "--json").out)
    assert [x["status"] for x in plugins if x["name"] == "mine"] == [status]


def test_a_scaffolded_plugin_has_only_a_lower_bound(cli):
    cli("new-plugin", "my-plugin")
    version = cli("--version").out.split()[1]
    assert f'"rl-core>={version}"' in Path("my-plugin/pyproject.toml").read_text()


def test_only_declared_optional_members_can_be_read():
    env = optional.Env(SimpleNamespace(render_fps=5, secret=1))
    assert (env.render_fps, env.autoreset, env.state_dict()) == (5, False, {})
    with pytest.raises(AttributeError, match="secret"):
        _ = env.secret


def test_a_default_that_shadows_a_provided_name_is_warned_of(install, caplog):
    install("mine", PLUGIN)
    rl_train.train({**TINY, "module": {"name": "grouped"}, "loss": {"name": "asking"}})
    assert "loss.depth keeps its default, 2, though the module provides that name" in caplog.text


def test_a_table_that_shares_an_options_name_goes_only_to_whoever_asks_for_it():
    class Loss(ClipPPOLoss):
        def __init__(self, actor_network, critic_network, encoder):
            super().__init__(actor_network, critic_network)
            self.extra = encoder

    parts = rl_train.train(
        {**TINY, "loss": Loss, "encoder": lambda: torch.nn.Linear(4, 3)}
    ).components
    assert parts["loss"].extra is parts["encoder"]
    assert parts["encoder"] not in set(parts["module"].modules())


def test_a_subclass_that_supplies_its_bases_arguments_is_not_given_them_too():
    class Base:
        def __init__(self, network, length=5, critic=None, *, rate=1.0): ...

    class Forwards(Base):
        def __init__(self, *args, size: int, **options): ...

    class Supplies(Base):
        def __init__(self, module, *args, **options): ...

    assert list(Options(Forwards)) == ["size", "network", "critic", "rate"]
    assert list(Options(Supplies)) == ["module", "rate"]
