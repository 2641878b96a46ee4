import collections
import errno
import itertools
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from offpolicy_buffers import STORAGES, buffer, contents, numbered, steps
from tensordict import TensorDict

from rl_core import WriteError
from rl_offpolicy import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)


@pytest.mark.parametrize("storage", STORAGES)
@given(capacity=st.integers(1, 20), sizes=st.lists(st.integers(0, 30), min_size=1, max_size=5))
def test_it_holds_what_a_deque_would(storage, capacity, sizes):
    replay, model, count = buffer(capacity, storage=storage), collections.deque(maxlen=capacity), 0
    for size in sizes:
        slots = replay.extend(numbered(count, count + size))
        model.extend(range(count, count := count + size))
        assert len(replay) == len(model)
        if size:
            assert replay[slots]["number"].tolist() == list(model)[-size:]
            assert contents(replay) == list(model)
            sample = replay.sample()
            assert (sample.exclude("index") == numbered(0, count)[sample["number"]]).all()
            assert torch.equal(replay[sample["index"]]["number"], sample["number"])


@pytest.mark.parametrize("storage", STORAGES)
def test_neither_the_data_nor_a_sample_shares_its_memory(storage):
    replay, data = buffer(4, storage=storage), numbered(1, 5)
    replay.extend(list(data.unbind(0)))
    replay.extend(data)
    for td in (data, replay.sample(), replay[:], replay[-1]):
        td.zero_()
    assert contents(replay) == [1, 2, 3, 4]


@pytest.mark.parametrize("storage", STORAGES)
def test_a_refusal_changes_nothing(storage):
    replay, twin = (buffer(6, PrioritizedSampler(), storage) for _ in range(2))
    with pytest.raises(ValueError, match="empty"):
        replay.sample()
    replay.extend(numbered(0, 4))
    twin.extend(numbered(0, 4))
    more = numbered(4, 9)
    for data, message in [
        (more.copy().set("pixels", more["pixels"][:, :1]), r"'pixels' .*\[1, 3\].*\[2, 3\]"),
        (more.copy().set("number", more["number"].float()), "'number' is torch.float32"),
        (more.exclude(("nested", "odd")), "'nested.odd' is absent"),
        (more.copy().set("extra", torch.zeros(5)), "'extra' .* absent in the buffer"),
        (more.copy().set("text", "words"), "'text' is not a tensor"),
        (more.copy().set("index", torch.zeros(5)), "the buffer's to write"),
        (more.copy().set("mask", torch.ones(5, 2)), "10 values for 5 steps"),
        ([more[0], more[1].exclude("number")], "not all alike"),
        (more[0], r"\[rows\] or \[envs, time\]"),
        (torch.zeros(5), "expected a TensorDict"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.extend(data)
    for index, priority, message in [
        ([0, 1], [9, -1], "not -1"),
        ([0, 1], [9, torch.nan], "not nan"),
        ([0, 1], [9, torch.inf], "not inf"),
        ([0, 4], [9, 9], "index 4 is not among the 4 rows"),
        ([0.5], [9], "whole number"),
        ([0, 1, 2], [9, 9], "2 priorities for 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.update_priority(index, priority)
    torch.testing.assert_close(replay.state_dict(), twin.state_dict())


def test_parts_that_cannot_work_are_refused(tmp_path):
    huge = TensorDict(x=torch.zeros(1, 10**6), batch_size=[1])
    for make, message in [
        (lambda: buffer(0), "greater than or equal to 1"),
        (lambda: buffer(10**9).extend(huge), "take the memmap storage"),
        (lambda: buffer(10**9, storage=LazyMemmapStorage).extend(huge), "GB free"),
        (lambda: ReplayBuffer(storage=buffer(1).storage), "a storage of its own"),
        (lambda: buffer(1, PrioritizedSampler), "is not a sampler"),
        (lambda: buffer(1, batch_size=None).sample(), "a batch_size"),
        (lambda: SliceSampler(), "either slice_len or num_slices"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_a_memmap_takes_its_room_at_once_so_that_a_full_disk_is_an_error(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.posix_fallocate", full, raising=False)
    replay = ReplayBuffer(storage=LazyMemmapStorage(10_000, scratch_dir="scratch"))
    with pytest.raises(WriteError, match="in scratch: No space left on device"):
        replay.extend(TensorDict(observation=torch.ones(1, 3), batch_size=[1]))


def test_a_memmap_may_be_larger_than_memory_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_core._memory._installed_memory", lambda: (100_000, "this machine has"))
    with pytest.raises(ValueError, match=r"this machine has .* take the memmap"):
        buffer(10_000).extend(numbered(0, 5))
    replay = ReplayBuffer(storage=LazyMemmapStorage(10_000, scratch_dir="scratch"))
    replay.extend(numbered(0, 5))
    assert contents(replay) == [0, 1, 2, 3, 4]
    assert not any((tmp_path / "scratch").iterdir())


def test_the_bookkeeping_is_under_a_fifth_of_even_cartpoles_rows():
    tracemalloc.start()  # it sees NumPy's memory, and not the rows, which are torch's
    replay = buffer(10**6, PrioritizedSampler())
    overhead = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 4 * 10**6 < overhead < 0.2 * 56 * replay.storage.max_size


def test_masked_steps_are_not_stored_and_the_latest_in_time_are_kept():
    replay, batch = buffer(4), steps([[0], [1]], torch.arange(4))
    batch["mask"] = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]]).bool().unsqueeze(-1)
    batch["collector", "mask"] = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 1]]).bool()
    replay.extend(batch)
    assert contents(replay, "observation") == [[0, 1], [0, 2], [1, 1], [1, 3]]


def test_random_rows_are_equally_likely():
    replay = buffer(50)
    replay.extend(numbered(0, 10))
    shares = replay.sample(50_000)["number"].bincount() / 50_000
    torch.testing.assert_close(shares, torch.full((10,), 0.1), atol=0.006, rtol=0)
    assert len(list(itertools.islice(replay, 20))) == 20


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_a_pass_gives_each_row_once(drop_last, sizes):
    replay = buffer(50, SamplerWithoutReplacement(drop_last=drop_last), batch_size=4)
    replay.extend(numbered(0, 10))
    replay.sample()
    passes = [[batch["number"].tolist() for batch in replay] for _ in range(2)]
    assert passes[0] != passes[1]
    for batches in passes:
        assert list(map(len, batches)) == sizes
        assert len(set(itertools.chain(*batches))) == sum(sizes)


@given(
    capacity=st.sampled_from([1, 5, 16, 17, 256, 300, 5000]),
    alpha=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 99),
)
def test_frequencies_and_weights_follow_the_priorities(capacity, alpha, seed):
    torch.manual_seed(seed)
    replay = buffer(capacity, PrioritizedSampler(alpha=alpha, beta=0.7))
    model, highest = torch.zeros(capacity, dtype=torch.float64), 1
    for _ in range(3):
        model[replay.extend(numbered(0, int(torch.randint(1, capacity + 1, ()))))] = highest
        index = torch.randperm(len(replay))[: len(replay) // 2 + 1]
        model[index] = (torch.rand(len(index)) * 3).exp().double() - 0.9
        highest = max(highest, model.max().item())
        replay.update_priority(index, model[index])
    masses, sample = model[: len(replay)] ** alpha, replay.sample(20_000)
    found = sample["index"].bincount(minlength=len(replay)).cumsum(0) / 20_000
    assert (found - masses.cumsum(0) / masses.sum()).abs().max() < 0.015  # Kolmogorov, p = 0.0003
    weights = (masses.min() / masses[sample["index"]]) ** 0.7
    torch.testing.assert_close(sample["priority_weight"], weights.float())


def test_no_empty_slot_is_drawn_in_a_million(monkeypatch):
    replay = buffer(500, PrioritizedSampler(alpha=1))
    replay.extend(TensorDict(x=torch.zeros(100), batch_size=[100]))
    for scale in (1e12, 1e-6):  # a tree kept by differences would be left with rounding errors
        replay.update_priority(torch.arange(100), scale * torch.rand(100))
    assert replay.sample(10**6)["index"].max() == 99
    monkeypatch.setattr(torch, "rand", lambda count, dtype: torch.ones(count, dtype=dtype))
    assert replay.sample(1)["index"] == 99


def test_a_new_row_has_the_highest_priority():
    replay = buffer(9, PrioritizedSampler(alpha=0.5, beta=1))
    replay.extend(numbered(0, 2))
    replay.update_priority([0, 1], [1, 16])
    replay.extend(numbered(2, 3))
    sample = replay.sample(100)
    weights = dict(zip(sample["number"].tolist(), sample["priority_weight"].tolist(), strict=True))
    assert weights == {0: 1, 1: 0.25, 2: 0.25}  # masses 1, 4 and 4


@st.composite
def collected(draw):
    """A capacity, and batches from envs whose episodes end, are abandoned, or have fillers."""
    envs, ids = draw(st.integers(1, 3)), draw(st.sampled_from(["none", "kept", "shuffled", "flat"]))
    names, batches = itertools.count(), []
    at = [(next(names), 0) for _ in range(envs)]
    for length in draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)):
        rows = []
        for env in range(envs):
            for _ in range(length):
                event = draw(st.sampled_from([*["on"] * 7, "done", "abandoned", "filler"]))
                rows.append((*at[env], event == "done", event != "filler"))
                if event != "filler":
                    at[env] = (at[env][0], at[env][1] + 1) if event == "on" else (next(names), 0)
        episode, time, done, real = torch.tensor(rows).view(envs, length, 4).unbind(-1)
        batch = steps(episode, time, done.bool()).set("mask", real.bool().unsqueeze(-1))
        if ids == "shuffled":
            batch = batch[draw(st.permutations(range(envs)))]
        batches.append(
            {"none": batch.exclude("collector"), "flat": batch.reshape(-1)}.get(ids, batch)
        )
    return draw(st.integers(1, 40)), batches


def filled(capacity, batches, sampler):
    replay = buffer(capacity, sampler)
    for batch in batches:
        replay.extend(batch)
    return replay, set(map(tuple, contents(replay, "observation"))) if len(replay) else set()


@given(collected(), st.integers(1, 4))
def test_slices_are_exactly_the_stored_runs_of_one_episode(data, length):
    replay, stored = filled(*data, SliceSampler(slice_len=length))
    runs = {tuple((episode, time + k) for k in range(length)) for episode, time in stored}
    possible = {run for run in runs if stored.issuperset(run)}
    if not possible:
        with pytest.raises(ValueError, match=r"empty|a slice needs"):
            replay.sample(length)
        return
    slices = replay.sample(1000 * length)["observation"].view(1000, length, 2).tolist()
    assert {tuple(map(tuple, run)) for run in slices} == possible


@given(collected(), st.integers(2, 4))
def test_n_step_returns_stop_where_the_episode_or_the_data_does(data, n):
    replay, stored = filled(*data, SamplerWithoutReplacement())
    for row in replay.sample(40, n_steps=n, gamma=0.5).unbind(0) if stored else ():
        episode, time = row["observation"].tolist()
        count = sum((episode, time + k) in stored for k in range(n))
        assert row["steps_to_next_obs"] == count
        assert row["next", "observation"].tolist() == [episode, time + count]
        assert row["next", "reward"] == sum(0.5**k * (time + k + 1) for k in range(count))


def test_a_rare_slice_is_found_and_its_ends_are_marked():
    replay = ReplayBuffer(storage=LazyTensorStorage(9000), sampler=SliceSampler(num_slices=2))
    replay.extend(steps(torch.arange(1, 8000), 0, torch.ones(7999).bool()))
    replay.extend(steps(0, [5, 6, 7]))
    sample = replay.sample(6)
    assert sample["observation"][:, 1].tolist() == [5, 6, 7] * 2
    assert sample["is_init"].flatten().tolist() == [True, False, False] * 2
    for flag in ("done", "truncated"):
        assert sample["next", flag].flatten().tolist() == [False, False, True] * 2
    assert not replay[-1]["next", "done"]
    with pytest.raises(ValueError, match="multiple of num_slices"):
        replay.sample(5)


def test_following_an_episode_from_given_slots():
    replay = ReplayBuffer(storage=LazyTensorStorage(9))
    replay.extend(steps(torch.tensor([0, 1, 0, 1, 0]), [0, 0, 1, 1, 2]))
    slots, counts = replay.follow(torch.tensor([0, 3]), 3)
    assert (slots.tolist(), counts.tolist()) == ([[0, 2, 4], [3, 3, 3]], [3, 1])
    assert (replay.steps_left().tolist(), replay.written) == ([3, 2, 2, 1, 1], 5)
    with pytest.raises(IndexError, match="not among the buffer's rows"):
        replay.follow(torch.tensor([5]), 2)


@pytest.mark.parametrize("capacity", [37, 500])
def test_sequences_stay_in_one_episode_and_cover_its_steps_about_evenly(capacity):
    from rl_offpolicy._replay.sequences import sample_sequences

    buffer, lengths = (
        ReplayBuffer(storage=LazyTensorStorage(capacity)),
        torch.tensor([[3], [7], [30]]),
    )
    for start in range(0, 90, 6):
        time = torch.arange(start, start + 6).expand(3, -1)
        step, ids = time % lengths, time // lengths * 3 + torch.arange(3)[:, None]
        following = {"done": (step == lengths - 1)[..., None], "reward": torch.zeros(3, 6, 1)}
        entries = {"step": step, "collector": {"traj_ids": ids}, "next": following}
        buffer.extend(TensorDict(entries, [3, 6]))
        if start == 30:  # links that were made before, and those that are kept up after
            buffer.move(torch.tensor([0]), -1)
    stored = buffer[:]
    rows = sample_sequences(buffer, 4000, 4, 2)
    learnt, ids, step = rows["collector", "mask"], rows["collector", "traj_ids"], rows["step"]
    assert (ids == ids[:, :1]).all()
    assert ((step - step[:, :1] == torch.arange(6)) | ~learnt).all()
    oldest = {
        int(x): stored["step"][stored["collector", "traj_ids"] == x].min() for x in ids.unique()
    }
    from_start = step[:, 0] == torch.tensor([oldest[int(x)] for x in ids[:, 0]])
    assert torch.equal(learnt[:, 0], from_start)
    drawn = stored[rows["index"][:, 0]]
    assert ((step == drawn["step"][:, None]) & learnt).any(1).all()
    counts = (ids * 100 + step)[learnt].unique(return_counts=True)[1]
    assert len(counts) == len(buffer)
    assert counts.float().quantile(0.95) < 4 * counts.float().quantile(0.05)


@pytest.mark.parametrize(("alpha", "eps"), [(0.0, 0.0), (1.0, 0.0), (2.0, 1.0)])
def test_a_changed_exponent_applies_to_the_rows_that_are_there_already(alpha, eps):
    sampler = PrioritizedSampler(alpha=0.5, beta=1.0, eps=0.0)
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    buffer.extend(TensorDict(x=torch.arange(4), batch_size=[4]))
    priorities = torch.tensor([1.0, 4.0, 9.0, 16.0])
    buffer.update_priority(torch.arange(4), priorities)
    sampler.alpha, sampler.eps = alpha, eps
    buffer.update_priority(torch.tensor([1]), priorities[1:2])
    sample, masses = buffer.sample(20_000), (priorities + eps) ** alpha
    shares = sample["x"].bincount() / 20_000
    torch.testing.assert_close(shares, masses / masses.sum(), atol=0.015, rtol=0)
    torch.testing.assert_close(sample["priority_weight"], masses.min() / masses[sample["x"]])
