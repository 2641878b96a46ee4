"""Keeping each frame once, and checkpointing only what has changed."""

import copy
import io
import json
import pickle
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
from device_recipes import RECIPES
from hypothesis import given, settings
from hypothesis import strategies as st
from offpolicy_buffers import buffer, films
from runs import assert_same_run, checkpoints
from tensordict import TensorDict
from thorough import few

import rl_core
import rl_train
from rl_core import UsageError
from rl_offpolicy import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SliceSampler,
)
from rl_offpolicy._replay import blocks, frames

STORED = Path(__file__).parent / "stored_buffers"
SAMPLERS = [RandomSampler, PrioritizedSampler, lambda: SliceSampler(slice_len=2)]


def plain(capacity):
    return LazyTensorStorage(capacity, compact=False)


def filled(replay, batches):
    for batch in batches:
        replay.extend(batch)
    return replay


def assert_same(one, other):
    torch.testing.assert_close(one.to_dict(), other.to_dict(), rtol=0, atol=0, equal_nan=True)


def frames_held(replay):
    return sum(int((x._references > 0).sum()) for x in replay.storage._pools.values())


def saved_bytes(replay):
    replay.save("sized")
    return Path("sized").stat().st_size


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2048)


@settings(max_examples=120)
@given(
    capacity=st.integers(1, 90),
    envs=st.integers(1, 9),
    lengths=st.lists(st.integers(1, 7), min_size=1, max_size=6),
    seed=st.integers(0, 999),
    kind=st.fixed_dictionaries(
        {
            "stack": st.integers(1, 4),
            "axis": st.sampled_from([0, -1]),
            "padding": st.sampled_from(["repeat", "zero", "other"]),
            "dtype": st.sampled_from([torch.uint8, torch.float32]),
            "ends": st.sampled_from([0.05, 0.6]),
        }
    ),
    storage=st.sampled_from([LazyTensorStorage, LazyMemmapStorage]),
    sampler=st.sampled_from(SAMPLERS),
    reloaded=st.integers(0, 9),
)
def test_it_gives_the_samples_of_a_plain_buffer(
    small_blocks, capacity, envs, lengths, seed, kind, storage, sampler, reloaded
):
    pair = [buffer(capacity, sampler(), make) for make in (storage, plain)]
    for number, batch in enumerate(films(envs, lengths, seed, **kind)):
        samples = []
        for side, replay in enumerate(pair):
            replay.extend(batch)
            if number == reloaded:  # into a larger one, which renumbers the slots
                replay.save("saved")
                replay = pair[side] = buffer(capacity + seed % 3, sampler(), [storage, plain][side])
                replay.load("saved")
            torch.manual_seed(number)
            try:
                samples.append(sample := replay.sample(n_steps=1 + seed % 3, gamma=0.9))
                replay.update_priority(sample["index"], sample["next", "reward"])
            except UsageError:
                samples.append(TensorDict())
        assert_same(*samples)
        if len(pair[0]):
            rows = pair[0][:]
            assert_same(rows, pair[1][:])
            assert rows["observation"].is_contiguous()
            (pool,) = pair[0].storage._pools.values()  # and no frame is held without need
            assert pool._references.sum() == 2 * pool.stacking.count * len(rows)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("padding", ["repeat", "zero"])
def test_it_holds_exactly_the_distinct_frames(axis, padding):
    batches = films(4, [5] * 30, 0, stack=4, axis=axis, padding=padding, ends=0.03)
    replay = filled(buffer(200), batches)
    seen = torch.cat([replay[:]["observation"], replay[:]["next", "observation"]])
    distinct = seen.movedim(axis % 3 + 1, 1).flatten(0, 1).unique(dim=0)
    assert len(distinct) <= frames_held(replay) <= len(distinct) + 2  # a hint may be lost
    assert saved_bytes(replay) < 1.5 * 200 * (16 * 17 + 100)


def shrunk(env):
    kept = np.ix_(np.arange(84) * 210 // 84, np.arange(84) * 160 // 84)
    space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[kept], space)


@pytest.mark.parametrize(
    "options",
    [
        {"vectorization_mode": "vector_entry_point"},
        {
            "obs_type": "grayscale",
            "wrappers": [shrunk, {"name": "FrameStackObservation", "stack_size": 4}],
        },
        {
            "transforms": [
                {"name": "grayscale"},
                {"name": "resize", "w": 84},
                {"name": "frame-stack", "N": 4},
            ]
        },
    ],
    ids=["ale", "gymnasium", "ours"],
)
def test_a_row_of_atari_takes_under_8_kb(options):
    pytest.importorskip("ale_py")
    recipe = {
        "frames": 400,
        "env": {"id": "ALE/Pong-v5", "num_envs": 2, **options},
        "module": {"hidden": [4]},
        "loss": {"name": "dqn"},
        "storage": {"max_size": 400},
    }
    replay = rl_train.train(recipe, quiet=True).components["buffer"]
    assert replay[0]["observation"].numel() == 4 * 84 * 84
    assert saved_bytes(replay) / len(replay) < 8000


def test_frames_with_one_hash_stay_apart(monkeypatch):
    batches, start = list(films(3, [4] * 5, 0)), frames.FramePool.__init__

    def blind(pool, *arguments):
        start(pool, *arguments)
        pool._weights[1:] = 0

    monkeypatch.setattr(frames.FramePool, "__init__", blind)
    for batch in batches:
        batch["observation"][..., 0, :4] = batch["next", "observation"][..., 0, :4] = 7
    assert_same(filled(buffer(25), batches)[:], filled(buffer(25, storage=plain), batches)[:])


def test_nan_and_negative_zero_keep_their_bits():
    rows = torch.zeros(3, 64)
    rows[1], rows[2] = -0.0, torch.nan
    replay = filled(buffer(9), [TensorDict({"x": rows, "next": {"x": rows.roll(1, 0)}}, 3)])
    assert torch.equal(replay[:]["x"].view(torch.int32), rows.view(torch.int32))
    assert frames_held(replay) == 3


def test_a_blank_start_does_not_hide_the_stacking():
    blank = next(films(2, [3], 0, stack=4, axis=-1))
    blank["observation"].zero_(), blank["next", "observation"].zero_()
    replay = filled(buffer(200), [blank, *films(2, [50], 1, stack=4, axis=-1, ends=0)])
    assert frames_held(replay) == 1 + 2 * 51


def test_memory_is_asked_for_frames_and_a_refusal_to_grow_loses_nothing(monkeypatch):
    def memory(size):
        monkeypatch.setattr("rl_core._memory._host_memory", lambda: (size, "there is"))

    memory(1000 * 16 * 17 * 2)
    smooth = list(films(2, [50], 0, stack=4, ends=0))
    with pytest.raises(UsageError, match=r"lower storage\.max_size"):
        filled(buffer(1000, storage=plain), smooth)
    replay = filled(buffer(1000), smooth)
    before = replay[:]
    with pytest.raises(UsageError, match=r"lower storage\.max_size"):
        filled(replay, films(2, [400], 1, stack=4, padding="other", ends=0.9))
    assert_same(replay[:], before)


class Doubling(LazyTensorStorage):
    def write(self, start, rows):
        super().write(
            start, {key: x * 2 if x.is_floating_point() else x for key, x in rows.items()}
        )

    def read(self, index, keys):
        return {
            k: x / 2 if x.is_floating_point() else x for k, x in super().read(index, keys).items()
        }


@pytest.mark.parametrize("source", [LazyTensorStorage, plain, Doubling])
@pytest.mark.parametrize("target", [LazyMemmapStorage, plain, ListStorage, Doubling])
def test_any_storage_takes_any_others_state(small_blocks, source, target):
    batches = list(films(3, [4] * 6, 0, dtype=torch.float32))
    saved, loaded = filled(buffer(30, storage=source), batches[:5]), buffer(30, storage=target)
    loaded.extend(batches[2])
    torch.save(saved.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(filled(loaded, batches[5:])[:], filled(buffer(30, storage=plain), batches)[:])


def test_it_survives_a_copy_and_its_own_state(small_blocks):
    batches = list(films(3, [4] * 6, 0))
    replay = filled(buffer(30), batches[:5])
    replay.load_state_dict(replay.state_dict())
    for each in (copy.deepcopy(replay), pickle.loads(pickle.dumps(replay)), replay):
        assert_same(filled(each, batches[5:])[:], filled(buffer(30, storage=plain), batches)[:])


@pytest.mark.parametrize("name", ["format-1-frames", "format-2-frames"])
def test_a_stored_buffer_of_frames_opens_compact(name):
    replay = buffer(20)
    replay.load(STORED / f"{name}.safetensors")
    written = safetensors.torch.load_file(STORED / "format-1-frames.safetensors")
    assert torch.equal(replay[:]["observation"], written["rows/0"])
    assert_same(replay[:], filled(buffer(20, storage=plain), films(2, [7, 7], 0))[:])
    assert frames_held(replay) < 30


def test_a_file_whose_frames_are_missing_is_refused():
    filled(buffer(20), films(2, [7], 0)).save("whole")
    with safetensors.safe_open("whole", "pt") as file:
        header = file.metadata()
    tensors = safetensors.torch.load_file("whole")
    safetensors.torch.save_file(tensors | {"frames/0/0": tensors["frames/0/0"][:3]}, "cut", header)
    with pytest.raises(UsageError, match="frames do not fit"):
        buffer(20).load("cut")


@given(st.integers(10, 90), st.lists(st.integers(1, 9), min_size=2, max_size=9), st.booleans())
def test_a_pieces_name_stands_for_its_contents(small_blocks, capacity, lengths, compact):
    replay, seen = ReplayBuffer(storage=LazyTensorStorage(capacity, compact=compact)), {}
    for number, batch in enumerate(films(3, lengths, 0, ends=0.3)):
        replay.extend(batch)
        if number == 3 and len(replay):  # as a hook might
            rows = replay.storage.read(torch.tensor([0]), [("observation",)])
            replay.storage.write(0, {key: x + 1 for key, x in rows.items()})
        state = copy.deepcopy(replay.state_dict())
        for piece in [
            *state["rows"],
            *(y for x in state.get("frames", {}).values() for y in x["pieces"]),
        ]:
            if "__piece__" in piece:
                earlier = seen.setdefault(piece["__piece__"], piece["columns"])
                torch.testing.assert_close(piece["columns"], earlier, rtol=0, atol=0)
        if number % 3 == 1:
            replay = ReplayBuffer(
                storage=LazyTensorStorage(capacity + number // 4, compact=compact)
            )
            replay.load_state_dict(state)


def pieces(checkpoint):
    return set(json.loads((checkpoint / "checkpoint.json").read_text())["pieces"])


def on_disk(run):
    return {x.name: x.stat().st_mtime_ns for x in Path(run, "checkpoints", "pieces").iterdir()}


PIXELS = RECIPES["pixels"] | {
    "frames": 320,
    "checkpoint_frames": 16,
    "keep_checkpoints": 2,
    "storage": {"max_size": 200},
}


@pytest.mark.parametrize("compact", few([True, False], True))
def test_checkpoints_write_only_what_is_new_and_resume_exactly(small_blocks, compact):
    recipe = PIXELS | {"storage": {"max_size": 200, "compact": compact}}
    rl_train.train(recipe, out="whole", quiet=True)
    rl_train.train(recipe | {"frames": 304}, out="parts", quiet=True)
    before = on_disk("parts")
    rl_train.resume("parts", frames=320, quiet=True)
    assert_same_run("whole", "parts")
    last, after = pieces(checkpoints("parts")[-1]), on_disk("parts")
    assert 0 < len(last - before.keys()) < len(last) / 4
    assert all(after[x] == before[x] for x in last & before.keys())
    assert after.keys() == set().union(*map(pieces, checkpoints("parts")))
    state = torch.load(checkpoints("parts")[-1] / "state.pt", weights_only=False)
    assert "'columns'" not in repr(state)


def test_a_damaged_piece_costs_only_the_checkpoints_that_hold_it(small_blocks, caplog):
    rl_train.train(PIXELS, out="whole", quiet=True)
    shutil.copytree("whole", "broken")
    *_, earlier, last = checkpoints("broken")
    Path("broken/checkpoints/pieces", min(pieces(last) - pieces(earlier))).write_bytes(b"spoilt")
    assert rl_train.evaluate("broken", episodes=1)["episodes"] == 1
    assert not caplog.records
    rl_train.resume("broken", quiet=True)
    assert f"skipping {last}" in caplog.text
    assert_same_run("whole", "broken")


def test_a_failed_checkpoint_leaves_the_earlier_one_and_no_pieces(small_blocks, monkeypatch):
    rl_train.train(PIXELS | {"frames": 160}, out="run", quiet=True)
    before = on_disk("run")

    def full(module, path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("rl_train._runs.weights.write", full)
        with pytest.raises(rl_core.WriteError, match="No space"):
            rl_train.resume("run", frames=176, quiet=True)
    assert on_disk("run") == before
    assert rl_train.resume("run", frames=176, quiet=True).frames == 176
