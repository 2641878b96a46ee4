"""A secret reaches the component that needs it, and nothing that a run writes."""

import shutil
import tomllib
import types
from pathlib import Path

import gymnasium
import pytest
import tomli_w
from gymnasium.envs.classic_control import CartPoleEnv
from runs import TINY, assert_same_run
from toys import SavedCounter

import rl_train
from rl_core import UsageError

KEY = "sk-4f9a0c7e21"


class Remote(CartPoleEnv):
    def __init__(self, api_key=KEY, headers=None, url="", eos_token=""):
        super().__init__()
        self.options = {"api_key": api_key, "headers": headers, "url": url}
        assert KEY in str([*self.options.values()][bool(headers) + 2 * bool(url)])


class Signed(gymnasium.Wrapper):
    def __init__(self, env, password):
        super().__init__(env)
        self.password = password
        assert password == KEY


def leaks():
    files = (x for x in Path().rglob("*") if x.is_file())
    return [str(x) for x in files if KEY.encode() in x.read_bytes() or KEY in str(x)]


WRITTEN = {
    "RL_CORE_ENV_API_KEY": {"api_key": KEY},
    "RL_CORE_ENV_HEADERS_X_API_KEY": {"headers": {"X-Api-Key": KEY}},
    "RL_CORE_ENV_URL": {"url": f"https://me:{KEY}@example.invalid"},
    "RL_CORE_ENV_URL_1": {"url": ["https://example.invalid", f"https://me:{KEY}@example.invalid"]},
    "RL_CORE_ENV_API_KEY_0": {"api_key": [KEY]},
    "RL_CORE_ENV_HEADERS_0_TOKEN": {"headers": [{"host": "first", "token": KEY}]},
    "RL_CORE_ENV_WRAPPERS_0_PASSWORD": {"wrappers": [{"name": Signed, "password": KEY}]},
}


@pytest.mark.parametrize("variable", WRITTEN)
def test_one_in_the_recipe_is_written_nowhere_and_is_asked_for_again(
    variable, monkeypatch, no_charts
):
    run = rl_train.train({**TINY, "env": {"id": Remote, **WRITTEN[variable]}}, out="run")
    assert KEY not in str(run.recipe)  # which is what a tracker is sent
    assert rl_train.evaluate(run, episodes=1)["episodes"] == 1
    with pytest.raises(UsageError, match=f"variable {variable}, which is not set"):
        rl_train.resume("run", frames=400)
    monkeypatch.setenv(variable, KEY)
    assert rl_train.resume("run", frames=400).frames >= 400
    rl_train.report(["run"], "report.html")
    assert not leaks()


def test_the_command_line_can_give_it_again(cli):
    rl_train.train({**TINY, "env": {"id": Remote, "api_key": KEY, "num_workers": 2}}, out="run")
    assert cli("eval", "run", "--episodes", 1, "--set", f"env.api_key={KEY}").status == 0
    assert cli("resume", "run", "--frames", 400, "--set", f"env.api_key={KEY}").status == 0
    assert not leaks()


def test_a_variables_text_is_never_recorded_and_its_number_is(monkeypatch):
    for name, value in {"ADDRESS": f"host/{KEY}", "SEED": "7", "RATE": "1e-2"}.items():
        monkeypatch.setenv(name, value)
    env = {"id": Remote, "url": {"env_var": "ADDRESS"}, "eos_token": "</s>"}
    changes = {"seed": {"env_var": "SEED"}, "learner.learning_rate": {"env_var": "RATE"}}
    rl_train.train({**TINY, "env": env}, overrides=changes, out="run")
    recipe = tomllib.loads(Path("run/recipe.toml").read_text())
    assert (recipe["seed"], recipe["learner"]["learning_rate"]) == (7, 0.01)
    assert (recipe["env"]["url"], recipe["env"]["eos_token"]) == ({"env_var": "ADDRESS"}, "</s>")
    assert rl_train.resume("run", frames=400).frames >= 400
    assert not leaks()


def test_the_text_of_a_variable_in_a_list_is_not_recorded(monkeypatch):
    monkeypatch.setenv("ADDRESS", f"host/{KEY}")
    rl_train.train({**TINY, "env": {"id": Remote, "url": [{"env_var": "ADDRESS"}]}}, out="run")
    assert rl_train.resume("run", frames=400).frames >= 400
    assert not leaks()


class Connected(SavedCounter):
    def __init__(self, api_key):
        super().__init__()
        self.client = types.SimpleNamespace(key=api_key)

    def state_dict(self):
        return super().state_dict() | {"client": self.client}


def test_an_env_is_not_saved_if_an_object_in_its_state_holds_one():
    rl_train.train({**TINY, "env": {"name": Connected, "api_key": KEY}}, out="run")
    assert not leaks()


class Notifier:
    def __init__(self, token):
        self.token = token

    def rl_run_start(self):
        pass


def test_a_secret_of_another_part_leaves_resuming_exact_and_evaluation_free(monkeypatch):
    monkeypatch.setenv("TOKEN", "0123456789")
    recipe = {**TINY, "logger": {"name": Notifier, "token": {"env_var": "TOKEN"}}}
    first = rl_train.train(recipe | {"frames": 100}, out="parts")
    assert first.components["logger"].token == "0123456789"
    assert_same_run(rl_train.train(recipe), rl_train.resume("parts", frames=TINY["frames"]))
    monkeypatch.delenv("TOKEN")
    assert rl_train.evaluate("parts", episodes=1)["episodes"] == 1


def test_a_sweep_and_mlflow_keep_it_too(no_charts):
    recipe = {**TINY, "env": {"id": "CartPole-v1"}, "logger": {"name": "mlflow"}}
    rl_train.train(recipe | {"env": {"id": Remote, "api_key": KEY}})
    recipe = {**TINY, "env": {"id": "remote.py:make", "api_key": KEY}}
    Path("remote.py").write_text(
        "import gymnasium\ndef make(api_key):\n assert len(api_key) == 13\n"
        " return gymnasium.make('CartPole-v1', max_episode_steps=5)\n"
    )
    assert rl_train.sweep(recipe, "sweep", episodes=1, quiet=True)[0]["score"] == 5
    for value in (KEY, [KEY]):
        with pytest.raises(UsageError, match="api_key is a secret"):
            rl_train.sweep(recipe, "other", grid={"env.api_key": [value]})
    assert not leaks()


def test_a_report_hides_one_that_an_earlier_release_recorded(no_charts):
    run = Path(shutil.copytree(Path(__file__).with_name("stored_runs") / "format-1", "run"))
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    recipe["env"]["api_key"], other = KEY, shutil.copytree(run, "other")
    (run / "recipe.toml").write_text(tomli_w.dumps(recipe))
    rl_train.report([run, other], "report.html")
    assert leaks() == ["run/recipe.toml"]


def test_rows_of_data_are_recorded_whatever_their_columns_are_called():
    def make(rows, prompts):
        return Remote()

    rows, prompts = [{"prompt": "Guess it.", "secret": "marble"}], [{"ask": "?", "secret": "sand"}]
    run = rl_train.train({**TINY, "env": {"id": make, "rows": rows, "prompts": prompts}})
    assert (run.recipe["env"]["rows"], run.recipe["env"]["prompts"]) == (rows, prompts)
