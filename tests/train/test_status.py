"""What the terminal shows of a run."""

from rl_train._recipe.settings import Length
from rl_train._training.status import Status


def shown(total, *rows):
    status = Status(Length(total), {})
    for number, row in enumerate(rows, 1):
        clock = {"frames": 100 * number, "seconds": 2.0 * number, "frames_per_second": 999.0}
        status.add(clock | row)
    return status.lines()


def ended(episodes, score, **others):
    return {"episodes": episodes, "return_mean": score, "length_mean": 2 * score, **others}


def test_the_return_is_a_mean_over_recent_episodes_with_its_change():
    old = [ended(1, -50.0)] * 16 + [ended(1, 10.0), ended(1, 20.0)]
    recent = [ended(3, 10.0, **{"info/success": 1.0}), ended(1, 50.0, **{"info/success": 0.0})]
    last = {"episodes": 0, "eval/return_mean": 1234.5, "kl": 0.01234, "red/entropy": 0.5}
    assert shown(10_000, *old, *recent, last | {"info/kl": 1.0}) == [
        "2,100/10,000 frames  50 frames/s  0:02:38 left",
        "return 20 (+5)  evaluation 1,234  length 40  info/success 0.75",
        "kl 0.0123  red/entropy 0.5",
    ]


def test_an_info_counts_only_in_the_batches_that_have_it():
    rows = [ended(1, 1.0, **{"info/success": x}) for x in [0.0] * 28 + [1.0]]
    assert shown(10_000, *rows, ended(8, 1.0))[1].endswith("info/success 0.5")


def test_the_pace_forgets_a_long_wait():
    later = [{"episodes": 0, "seconds": seconds} for seconds in (102.0, 104.0)]
    assert shown(1000, {"episodes": 0}, *later)[0] == "300/1,000 frames  50 frames/s  0:00:14 left"


def test_before_any_episode_and_with_no_rewards():
    assert shown(900, {"episodes": 0}) == ["100/900 frames  999 frames/s", "return -"]
    assert shown(100, {"loss_objective": 2.5, "eval/loss": 3.0})[1] == "loss 2.5  evaluation loss 3"


def test_a_metrics_name_cannot_drive_the_terminal():
    line = shown(100, ended(1, 1.0, **{"info/\x1b[2J\n": 0.5}))[1]
    assert line.endswith("info/\\x1b[2J  0.5")


def test_a_resumed_run_shows_its_latest_evaluation_at_once():
    status = Status(Length(1000), {"frames": 100, "eval/return_mean": 42.0})
    status.add({"frames": 200, "seconds": 2.0, "frames_per_second": 100.0})
    assert "evaluation 42" in status.lines()[1]
