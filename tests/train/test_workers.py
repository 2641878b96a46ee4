"""Whatever a worker does, it ends with the cause and leaves nothing behind."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from faults import Faulty, descendants, is_running, until
from runs import TINY, rows
from toys import Counter

import rl_train
from rl_core import SerialEnv, rollout
from rl_core.nn import ActorCritic
from rl_train import MultiAsyncCollector, MultiSyncCollector, ParallelEnv
from rl_train._processes import pool

CAUSES = {
    "raises": r"(?s)worker \d failed:.*in go_wrong.*KeyError: 'no such joint'",
    "killed": r"worker \d died with exit code -9 \(SIGKILL\)",
    "exits": r"worker \d died with exit code 7",
    "crashes": r"(?s)exit code -11 \(SIGSEGV\).*in go_wrong",
    "hangs": r"(?s)worker \d gave no answer in 2 s.*worker_timeout.*in go_wrong",
}


def shared_memory():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:rl-train")


@pytest.fixture(autouse=True)
def _nothing_is_left(tmp_path):
    before = shared_memory(), descendants()
    yield
    assert shared_memory() <= before[0]
    assert descendants() <= before[1]

    def orphans():
        every = psutil.process_iter(["cwd"])
        return {x for x in every if x.info["cwd"] == str(tmp_path) and x != psutil.Process()}

    until(lambda: not any(map(is_running, orphans() - before[1])), 10)


def use(kind, fault, after=3):
    timeout = 2 if fault == "hangs" else 20
    if kind is ParallelEnv:
        env = ParallelEnv(2, [Counter, lambda: Faulty(fault, after)], worker_timeout=timeout)
        rollout(env, 9, break_when_any_done=False)
    module = ActorCritic(Counter().observation_spec, Counter().action_spec)
    for _ in kind(
        lambda: SerialEnv(1, lambda: Faulty(fault, after)), module, steps=2, worker_timeout=timeout
    ):
        pass


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("kind", [ParallelEnv, MultiSyncCollector, MultiAsyncCollector])
def test_a_fault_is_an_error_with_its_cause(kind, fault):
    with pytest.raises(RuntimeError, match=CAUSES[fault]):
        use(kind, fault)


@pytest.mark.parametrize("fault", ["raises", "exits", "hangs"])
def test_so_is_a_fault_in_making_the_env(fault, monkeypatch):
    monkeypatch.setattr(pool, "TIMEOUT", 2)
    with pytest.raises(RuntimeError, match=CAUSES[fault]):
        use(ParallelEnv, fault, after=0)


def test_a_worker_killed_or_frozen_while_idle_is_noticed_and_the_env_stays_closed():
    for number, cause in ((signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "no answer in 1 s")):
        before = descendants()
        env = ParallelEnv(2, Counter, worker_timeout=1)
        (descendants() - before).pop().send_signal(number)
        with pytest.raises(RuntimeError, match=cause):
            env.reset()
        with pytest.raises(RuntimeError, match="closed"):
            env.reset()


def test_closing_or_dropping_an_env_closes_the_workers_envs():
    class Tidy(Counter):
        def close(self):
            Path(f"closed {os.getpid()}").touch()

    env = ParallelEnv(2, Tidy)
    env.close()
    env.close()
    ParallelEnv(3, Tidy).reset()
    gc.collect()
    assert len(list(Path().glob("closed *"))) == 5


def test_a_script_needs_no_main_guard_and_no_close():
    script = "import rl_train, toys; env = rl_train.ParallelEnv(2, toys.Counter)"
    script += "; print(env.reset().shape)"
    assert start("-c", script).communicate(timeout=90)[0] == "torch.Size([2])\n"


def start(*arguments):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=env, start_new_session=True, **pipes)


def train(*settings):
    settings = [f"--set={x}" for x in ("frames=1000000000", "compile=false", *settings)]
    return start("-m", "rl_core", "train", "cartpole-ppo", "--out", "run", *settings)


def test_ctrl_c_saves_the_run_even_if_the_workers_are_signalled_too(tmp_path):
    process = train("collector.name=async")
    until(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
    for worker in descendants(psutil.Process(process.pid)):
        worker.terminate()  # as a scheduler does
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert f"Saved at {rows(tmp_path / 'run')[-1]['frames']:,} frames" in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_second_ctrl_c_or_a_kill_takes_a_hung_worker_along(number):
    process = train('env={name="faults:Faulty", fault="hangs", num_envs=2, num_workers=2}')
    until(lambda: len(descendants(psutil.Process(process.pid))) == 4)
    os.killpg(process.pid, number)
    if number == signal.SIGINT:
        assert "again to stop at once" in process.stderr.readline()
        os.killpg(process.pid, number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (130 if number == signal.SIGINT else -9)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_stops_a_run_that_began_by_ignoring_it(number):
    class Signals:
        def rl_iteration_end(self):
            signal.raise_signal(number)
            signal.raise_signal(number)
            os._exit(7)

    def as_a_shells_background_job():
        signal.signal(number, signal.SIG_IGN)
        with contextlib.suppress(KeyboardInterrupt):
            rl_train.train(TINY, hooks=[Signals()])

    process = multiprocessing.get_context("fork").Process(target=as_a_shells_background_job)
    process.start(), process.join(60)
    assert process.exitcode == (0 if number == signal.SIGINT else -number)


def test_the_command_line_shows_the_workers_traceback_alone(cli):
    env = 'env={name="faults:Faulty", fault="raises", num_workers=2}'
    result = cli("train", "cartpole-ppo", "--set", env)
    assert result.status == 2
    assert result.err.startswith("error: worker 0 failed:\nTraceback")
    assert result.err.endswith("KeyError: 'no such joint'\n")
