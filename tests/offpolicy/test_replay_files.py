import io
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from offpolicy_buffers import STORAGES, buffer, contents, numbered, steps

from rl_offpolicy import PrioritizedSampler, SamplerWithoutReplacement, SliceSampler

STORED = Path(__file__).parent / "stored_buffers"
SAMPLERS = [
    lambda: None,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    lambda: SliceSampler(slice_len=2),
]


def wrapped(sampler, storage=STORAGES[0]):
    """Two open episodes, in a ring of 7 that has gone round; it holds their times 2 to 4."""
    replay = buffer(7, sampler, storage, batch_size=4)
    replay.extend(steps([[0], [1]], [0, 1, 2]))
    replay.extend(steps([[0], [1]], [3, 4]))
    replay.update_priority(torch.arange(7), replay[:]["next", "reward"])
    return replay


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loaded_buffer_goes_on_as_the_saved_one_does(storage, sampler):
    saved, loaded = wrapped(sampler(), storage), buffer(7, sampler(), batch_size=4)
    saved.sample()
    saved.save("new/buffer")
    loaded.load("new/buffer")
    futures = []
    for replay in (saved, loaded):
        torch.manual_seed(1)
        replay.extend(steps([[1], [0]], [5]))
        futures.append(torch.cat([replay.sample(n_steps=3, gamma=0.9) for _ in range(5)]))
    assert (futures[0] == futures[1]).all()


@pytest.mark.parametrize("storage", STORAGES)
def test_every_dtype_and_an_empty_buffer_are_saved(storage):
    saved, loaded = buffer(5, storage=storage), buffer(5, storage=storage)
    saved.save("empty")
    saved.extend(numbered(0, 3))
    saved.save("full")
    loaded.load("full")
    assert (loaded[:] == numbered(0, 3)).all()
    loaded.load("empty")
    assert len(loaded) == 0


def test_format_1_opens_in_a_larger_buffer_with_its_order_episodes_and_priorities():
    replay = buffer(8, PrioritizedSampler(beta=1))
    replay.load(STORED / "format-1.safetensors")
    replay.extend(steps(0, [5, 6]))
    assert contents(replay, "observation") == [
        *([0, time] for time in (2, 3, 4, 5, 6)),
        *([1, time] for time in (2, 3, 4)),
    ]
    sample = replay.sample(200, n_steps=9, gamma=1)
    episode, time = sample["observation"].unbind(-1)
    assert torch.equal(sample["next", "observation"][:, 1], 7 - 2 * episode)
    torch.testing.assert_close(sample["priority_weight"], (3 / (time + 1).clamp(max=5)) ** 0.6)


def test_a_checkpoint_holds_only_the_filled_rows():
    replay, file = buffer(10**6), io.BytesIO()
    replay.extend(numbered(0, 10))
    torch.save(replay.state_dict(), file)
    assert file.tell() < 10_000


def altered(name, header=(), tensors=()):
    with safetensors.safe_open(STORED / "format-1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["rl_offpolicy"]) | dict(header)
    tensors = safetensors.torch.load_file(STORED / "format-1.safetensors") | dict(tensors)
    safetensors.torch.save_file(tensors, name, {"rl_offpolicy": json.dumps(header)})
    return name


def test_a_file_that_cannot_be_loaded_is_refused_and_nothing_is_lost():
    replay = buffer(7)
    replay.extend(numbered(0, 3))
    Path("cut").write_bytes((STORED / "format-1.safetensors").read_bytes()[:-9])
    Path("blank").touch()
    torch.save({}, "pickled")
    safetensors.torch.save_file({"x": torch.zeros(1)}, "weights")
    for path, message in [
        ("absent", "no file absent"),
        *((name, "not a saved buffer") for name in ("cut", "blank", "pickled", "weights")),
        (altered("newer", {"format": 3}), "format 3.*upgrade"),
        (altered("short", {"written": 3}), "should have 3 rows"),
        (altered("loose", tensors={"episodes/gaps": torch.full((7,), 99)}), "episodes do not fit"),
        (altered("other"), "'number' is absent"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.load(path)
    assert contents(replay) == [0, 1, 2]
    with pytest.raises(ValueError, match="7 rows, and the storage's max_size is 6"):
        buffer(6).load("other")


def test_a_failed_save_leaves_the_earlier_file(monkeypatch, tmp_path):
    replay = wrapped(None)
    replay.save("kept")
    before = Path("kept").read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    replay.extend(steps(0, [5]))
    with pytest.raises(ValueError, match="cannot write kept: No space"):
        replay.save("kept")
    assert [x.name for x in tmp_path.iterdir()] == ["kept"]
    assert Path("kept").read_bytes() == before
