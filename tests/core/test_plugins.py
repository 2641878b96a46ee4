import json
import subprocess
import sys

import pytest

import rl_core
from rl_core import UsageError

GOOD = '''
    def corridor(length: int = 3):
        """Walk to the [bold]far[/bold] end."""
        return "corridor", length

    def hello(argv):
        print("hello", *argv)

    @hookimpl
    def rl_components():
        return [
            Component("env", "corridor", f"{__name__}:corridor", "A [red]corridor[/red] :smile:"),
            Component("command", "hello", f"{__name__}:hello", "Greet."),
        ]
'''


def listing(cli):
    result = cli("list-plugins", "--json")
    assert result.status == 0
    return {plugin["name"]: plugin for plugin in json.loads(result.out)}


def test_a_plugin_adds_components_and_commands(install, cli):
    install("good", GOOD)
    assert rl_core.make("env", "corridor", length=5) == ("corridor", 5)
    assert cli("hello", "--to", "you").out == "hello --to you\n"
    assert "Greet." in cli("--help").out
    assert listing(cli)["good"] == {
        "name": "good",
        "version": "1.2",
        "status": "ok",
        "components": [
            {"kind": "env", "name": "corridor", "summary": "A [red]corridor[/red] :smile:"},
            {"kind": "command", "name": "hello", "summary": "Greet."},
        ],
    }


def test_a_plugins_text_stays_text(install, cli):
    install("good", GOOD)
    assert "A [red]corridor[/red] :smile:" in cli("list-plugins").out
    assert "[bold]far[/bold]" in cli("describe", "env", "corridor").out


LISTS = "@hookimpl\ndef rl_components():\n    return "


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("print('noise'); 1 / 0", "ZeroDivisionError"),
        ("def rl_components(): return []", "@rl_core.hookimpl"),
        ("@hookimpl\ndef rl_component(): return []", "Did you mean 'rl_components'?"),
        ("@hookimpl\ndef rl_run_start(trainer): pass", "trainer"),
        (LISTS + "1 / 0", "ZeroDivisionError"),
        (LISTS + "7", "TypeError"),
        (LISTS + "['env']", "Component objects"),
        (LISTS + "[Component('env', 'x', dict)]", "package.module:Name"),
        (LISTS + "[Component('env', 'x', 'bad.missing:X')]", "'bad.missing'"),
        (LISTS + "[Component('env', 'x', 'os:getcwd')] * 2", "2 times"),
    ],
)
def test_a_broken_plugin_is_listed_with_its_reason_and_harms_no_other(install, cli, source, reason):
    install("bad", source)
    install("good", GOOD)
    plugins = listing(cli)
    assert (plugins["bad"]["status"], plugins["bad"]["components"]) == ("broken", [])
    assert reason in plugins["bad"]["reason"]
    assert all(plugin["status"] == "ok" for name, plugin in plugins.items() if name != "bad")
    assert rl_core.make("env", "corridor") == ("corridor", 3)
    assert "broken" in cli("list-plugins").out
    with pytest.raises(UsageError, match="bad is broken"):
        rl_core.make("env", "x")


def test_garbled_entry_points_harm_no_other(install, cli):
    install("bad", GOOD, entry_points="[rl_core]\nno equals sign\n")
    install("unrelated", GOOD, entry_points="[console_scripts]\nno equals sign\n")
    plugins = listing(cli)
    assert (plugins["bad"]["status"], plugins["rl-train"]["status"]) == ("broken", "ok")
    assert "unrelated" not in plugins


def test_a_target_that_does_not_load_names_its_plugin(install):
    install("bad", LISTS + "[Component('env', 'x', 'bad:Missing')]")
    with pytest.raises(UsageError, match=r"'x' of bad cannot be loaded.*Missing"):
        rl_core.make("env", "x")


def test_incompatible_and_disabled_plugins_are_not_imported(install, cli, monkeypatch):
    monkeypatch.setenv("RL_CORE_DISABLE_PLUGINS", "Turned_Off, rl-core")
    install("too-new", "1 / 0", requires="rl_core>=99")
    install("turned-off", "1 / 0")
    install("fits", GOOD, requires="rl-core>=99; extra == 'future'")
    plugins = listing(cli)
    assert plugins["too-new"]["status"] == "incompatible"
    assert "rl-core>=99" in plugins["too-new"]["reason"]
    assert plugins["turned-off"]["status"] == plugins["rl-core"]["status"] == "disabled"
    assert plugins["fits"]["status"] == "ok"


def test_a_name_offered_twice_is_an_error_that_names_both(install):
    install("one", GOOD)
    install("two", GOOD.replace('"corridor", length', '"second", length'))
    with pytest.raises(UsageError, match="'one/corridor' or 'two/corridor'"):
        rl_core.make("env", "corridor")
    assert rl_core.make("env", "two/corridor") == ("second", 3)


def test_a_plugins_failing_hook_raises_once_the_others_have_heard(install):
    install("a-loud", "@hookimpl\ndef rl_iteration_end(): 1 / 0")
    install("b-calm", "heard = []\n@hookimpl\ndef rl_iteration_end(metrics): heard.append(metrics)")
    with pytest.raises(ZeroDivisionError, match="raised by rl_iteration_end of a-loud"):
        rl_core.Hooks().call("rl_iteration_end", run=None, metrics=7)
    assert sys.modules["b_calm"].heard == [7]


def test_a_failing_logger_is_turned_off_and_the_others_go_on(install, caplog):
    install("a-loud", "@hookimpl(trylast=True)\ndef rl_iteration_end(): 1 / 0")
    install("b-calm", "heard = []\n@hookimpl\ndef rl_iteration_end(metrics): heard.append(metrics)")
    hooks = rl_core.Hooks()
    for number in range(3):
        hooks.call("rl_iteration_end", run=None, metrics=number)
    assert sys.modules["b_calm"].heard == [0, 1, 2]
    assert caplog.text.count("rl_iteration_end of a-loud failed") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["describe", "loss", "ppo-clp"], "Did you mean 'ppo-clip'?"),
        (["describe", "los", "ppo-clip"], "Did you mean 'loss'?"),
    ],
)
def test_a_misspelt_name_gets_the_nearest(cli, arguments, message):
    result = cli(*arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_describe_shows_own_and_inherited_options(cli):
    text = " ".join(cli("describe", "loss", "ppo-clip").out.split())
    assert "clip_epsilon = 0.2" in text
    assert 'loss_critic_type = "l2" ("l1" | "l2" | "smooth_l1")' in text
    assert "entropy_coeff = 0.01 (float >= 0 and <= 1,000,000" in text
    assert "The weight of that reward." in text


def test_every_component_of_ours_can_be_described(cli):
    for plugin in rl_core.list_plugins():
        assert plugin.status == "ok"
        for component in plugin.components:
            result = cli("describe", component.kind, component.name)
            assert result.status == 0, result.err
            assert result.out


@pytest.mark.parametrize("arguments", [["list-plugins"], ["--help"], ["train", "--help"]])
def test_nothing_heavy_is_imported_until_it_is_needed(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "rl_core", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pluggy" in imported
    assert not imported & {"torch", "numpy", "numba", "gymnasium", "transformers", "pydantic"}


def test_describe_shows_the_defaults_that_a_part_gives_other_tables(cli):
    assert "module.annealing_num_steps = 10000" in cli("describe", "loss", "dqn").out
    assert "other tables" not in cli("describe", "loss", "ppo-clip").out
