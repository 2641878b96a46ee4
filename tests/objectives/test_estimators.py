import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.objectives import value as their_modules
from torchrl.objectives.value import functional as theirs

import rl_core
import rl_objectives
from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_core.nn import ActorCritic
from rl_objectives import functional as ours

NAN = float("nan")
ARGUMENTS = {
    "generalized_advantage_estimate": "gamma lmbda value next reward done terminated",
    "td0_return_estimate": "gamma next reward terminated",
    "td1_return_estimate": "gamma next reward done terminated",
    "td_lambda_return_estimate": "gamma lmbda next reward done terminated",
    "vtrace_advantage_estimate": "gamma log_pi log_mu value next reward done terminated",
}
every_function = pytest.mark.parametrize("name", ARGUMENTS)


def column(*values):
    return torch.tensor(values).unsqueeze(-1)


def steps(*shape, dtype=torch.float32):
    data = {
        key: torch.randn(shape).to(dtype) for key in ("value", "next", "reward", "log_pi", "log_mu")
    }
    done = torch.rand(shape) < 0.2
    terminated = done & (torch.rand(shape) < 0.5)
    return {**data, "done": done, "terminated": terminated, "gamma": 0.9, "lmbda": 0.7}


def call(module, name, data, **options):
    if name.startswith("td0"):
        options.pop("time_dim", None)
    out = getattr(module, name)(*(data[key] for key in ARGUMENTS[name].split()), **options)
    return out if isinstance(out, tuple) else (out,)


def with_grad(data):
    """The same, with a gradient wanted, which takes the scan in place of the compiled loop."""
    return {**data, "reward": data["reward"].clone().requires_grad_()}


def naive(name, data, mask):
    """Each estimator from its definition as a forward sum, over `[time]` tensors."""
    size = len(mask)
    x = {
        key: value.tolist() if torch.is_tensor(value) else [value] * size
        for key, value in data.items()
    }
    ratio = (data["log_pi"] - data["log_mu"]).exp().clamp(max=1).tolist()

    def flows(t):
        return not x["done"][t] and t + 1 < size and mask[t + 1]

    def backup(t, future):
        return x["reward"][t] + (0 if x["terminated"][t] else x["gamma"][t] * future)

    def total(t, weight, decay):
        error = weight[t] * (backup(t, x["next"][t]) - x["value"][t])
        return error + (x["gamma"][t] * decay[t] * total(t + 1, weight, decay) if flows(t) else 0)

    def returns(t, lmbda):
        later = returns(t + 1, lmbda) if flows(t) else x["next"][t]
        return backup(t, (1 - lmbda[t]) * x["next"][t] + lmbda[t] * later)

    def at(t):
        if name.startswith("gen"):
            advantage = total(t, [1] * size, x["lmbda"])
            return [advantage, advantage + x["value"][t]]
        if name.startswith("vtrace"):
            later = x["value"][t + 1] + total(t + 1, ratio, ratio) if flows(t) else x["next"][t]
            advantage = ratio[t] * (backup(t, later) - x["value"][t])
            return [advantage, x["value"][t] + total(t, ratio, ratio)]
        return [returns(t, {"td0": [0] * size, "td1": [1] * size, "td_": x["lmbda"]}[name[:3]])]

    width = 1 if name.startswith("td") else 2
    return torch.tensor([at(t) if mask[t] else [0.0] * width for t in range(size)]).double().T


@every_function
@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    time_dim=st.integers(-3, 2),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    masked=st.booleans(),
    per_step=st.booleans(),
    strided=st.booleans(),
)
def test_loop_and_scan_equal_the_definition(
    name, shape, time_dim, dtype, masked, per_step, strided
):
    time_dim = time_dim % len(shape) - len(shape) * (time_dim < 0)
    data = steps(*shape, dtype=dtype)
    if per_step:
        data["gamma"], data["lmbda"] = torch.rand(2, *shape, dtype=dtype)
    mask = torch.rand(shape) < (0.7 if masked else 2)
    for key, value in data.items():
        if torch.is_tensor(value):
            value = value.where(mask, NAN) if value.is_floating_point() else value
            data[key] = (
                data[key].transpose(0, -1).contiguous().transpose(0, -1) if strided else value
            )
    data["next"] = data["next"].where(~data["terminated"], NAN)

    def rows(x):
        return x.movedim(time_dim, -1).reshape(-1, shape[time_dim])

    expected = [
        naive(name, {k: rows(x)[i] if torch.is_tensor(x) else x for k, x in data.items()}, real)
        for i, real in enumerate(rows(mask))
    ]
    for inputs in (data, with_grad(data)):
        out = call(ours, name, inputs, time_dim=time_dim, mask=mask if masked else None)
        assert {x.dtype for x in out} == {dtype}
        found = torch.stack([rows(x) for x in out], 1).double()
        assert_close(found, torch.stack(expected), atol=1e-5, rtol=1e-5)


@every_function
@pytest.mark.parametrize("shape", [(3, 40, 1), (2, 3, 17, 2), (40, 300, 1)])
def test_values_and_gradients_equal_torchrls(name, shape):
    data = steps(*shape)
    assert_close(call(ours, name, data), call(theirs, name, data), atol=1e-5, rtol=1e-5)
    leaves = [data[key].requires_grad_() for key in ("value", "next", "reward", "log_pi")]
    grads = [
        torch.autograd.grad(
            sum(x.sin().sum() for x in call(m, name, data)), leaves, allow_unused=True
        )
        for m in (ours, theirs)
    ]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@every_function
def test_compiled_and_vmapped_equal_eager(name):
    data = steps(3, 11, 1)
    mask = torch.rand(3, 11, 1) < 0.8
    expected = call(ours, name, data, mask=mask)
    torch.compiler.reset()
    arguments = [data[key] for key in ARGUMENTS[name].split()]
    backend = "inductor" if name.startswith("gen") else "aot_eager"
    out = torch.compile(getattr(ours, name), fullgraph=True, backend=backend)(*arguments, mask=mask)
    assert_close(out if isinstance(out, tuple) else (out,), expected)
    mapped = torch.vmap(lambda r: call(ours, name, {**data, "reward": r}, mask=mask))
    assert_close([x[0] for x in mapped(data["reward"][None])], list(expected))


@every_function
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(name, dtype):
    data = {**steps(2, 600, 1, dtype=dtype), "gamma": 0.999, "lmbda": 1.0}
    data["done"] = data["terminated"] = torch.zeros_like(data["done"])
    wide = {k: x.float() if torch.is_tensor(x) and x.dtype == dtype else x for k, x in data.items()}
    assert_close(call(ours, name, data)[0], call(ours, name, wide)[0].to(dtype))


@pytest.mark.parametrize(
    ("done", "terminated", "target"), [(True, False, 10), (True, True, 1), (False, True, 1)]
)
@every_function
def test_truncation_bootstraps_and_termination_does_not(name, done, terminated, target):
    zero = column(0.0)
    data = {"gamma": 0.9, "lmbda": 0.5, "value": zero, "log_pi": zero, "log_mu": zero}
    data |= {"reward": column(1.0), "next": column(10.0)}
    data |= {"done": column(done), "terminated": column(terminated)}
    assert call(ours, name, data)[-1].item() == pytest.approx(target)


def test_a_nan_value_after_termination_is_not_read():
    advantage, _ = ours.generalized_advantage_estimate(
        0.9, 1.0, column(0.0, 0.0), column(0.0, NAN), column(1.0, 1.0), column(False, True)
    )
    assert advantage.flatten().tolist() == pytest.approx([1.9, 1])


def test_identities_between_the_estimators():
    data = steps(4, 30, 1)
    data["next"][:, :-1] = data["next"][:, :-1].where(data["done"][:, :-1], data["value"][:, 1:])
    gae, td0, td1, td_lambda, vtrace = ARGUMENTS
    assert_close(call(ours, gae, data)[1], call(ours, td_lambda, data)[0])
    assert_close(call(ours, td_lambda, {**data, "lmbda": 0}), call(ours, td0, data))
    on_policy = {**data, "log_mu": data["log_pi"]}
    assert_close(call(ours, vtrace, on_policy)[1], call(ours, td1, data)[0])


@every_function
def test_mismatched_inputs_are_named(name):
    data = steps(4, 5, 1)
    with pytest.raises(ValueError, match=r"'next_state_value' has shape \[4, 5\], .* \[4, 5, 1\]"):
        call(ours, name, {**data, "next": data["next"][..., 0]})
    with pytest.raises(ValueError, match=r"'terminated' must have dtype torch\.bool"):
        call(ours, name, {**data, "terminated": data["terminated"].float()})


def a_batch():
    module = ActorCritic(Composite(observation=Unbounded(3)), Categorical(3))
    data = steps(4, 9, 1)
    following = {key: data[key] for key in ("reward", "done", "terminated")}
    following["observation"] = torch.randn(4, 9, 3)
    with torch.no_grad():
        batch = module(TensorDict({"observation": torch.randn(4, 9, 3), "next": following}, [4, 9]))
    batch["action_log_prob"] += torch.randn(4, 9) / 2
    return module, batch


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GAE", {"lmbda": 0.8}),
        ("TDLambdaEstimator", {"lmbda": 0.8}),
        ("TD0Estimator", {}),
        ("TD1Estimator", {}),
    ],
)
def test_estimator_modules_equal_torchrls(name, options):
    module, batch = a_batch()
    estimator = getattr(rl_objectives, name)(
        gamma=0.9, value_network=module.critic_network, **options
    )
    out = estimator(batch.clone())
    stored = out.exclude("advantage", "value_target").clone()
    assert_close(stored["next", "state_value"], module.critic_network(batch["next"])["state_value"])
    expected = getattr(their_modules, name)(gamma=0.9, value_network=None, **options)(stored)
    for key in ("advantage", "value_target"):
        assert_close(out[key], expected[key], atol=1e-5, rtol=1e-5)
        assert not out[key].requires_grad


def test_vtrace_module_scores_the_actions_with_the_present_policy():
    module, batch = a_batch()
    networks = {"actor_network": module.actor_network, "value_network": module.critic_network}
    out = rl_objectives.VTrace(gamma=0.9, c_thresh=0.8, **networks)(batch)
    log_pi = batch["logits"].log_softmax(-1).gather(-1, batch["action"][..., None])
    following = [out["next", key] for key in ("state_value", "reward", "done", "terminated")]
    log_mu = batch["action_log_prob"][..., None]
    expected = theirs.vtrace_advantage_estimate(
        0.9, log_pi, log_mu, out["state_value"], *following, c_thresh=0.8
    )
    assert_close((out["advantage"], out["value_target"]), expected)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "A2CLoss"])
@pytest.mark.parametrize("updated", [False, True])
def test_a_lagging_policys_steps_are_weighted_once(name, updated):
    """The policy that acted liked action 0 at 9 to 1, and the present one is indifferent."""
    module = ActorCritic(Composite(observation=Unbounded(1)), Categorical(2), hidden=[])
    torch.nn.utils.vector_to_parameters(torch.zeros(6), module.parameters())
    action, ended = torch.tensor([[0]] * 9 + [[1]]), torch.ones(10, 1, 1, dtype=torch.bool)
    seen = {"observation": torch.zeros(10, 1, 1)}
    outcome = seen | {"reward": (action == 0)[..., None].float(), "done": ended}
    acted = {"action": action, "action_log_prob": torch.tensor([0.9, 0.1]).log()[action]}
    networks = {"actor_network": module.actor_network, "value_network": module.critic_network}
    batch = rl_objectives.VTrace(**networks)(TensorDict(seen | acted | {"next": outcome}, [10, 1]))
    loss = getattr(rl_objectives, name)(*networks.values())
    if updated:
        rl_core.optional.Loss(loss).after_step()
    loss(batch.select(*loss.in_keys, strict=False))["loss_objective"].backward()
    # The expected reward is the probability of action 0, whose slope in a logit is 1/4.
    assert_close(module.actor_network.network[-1].bias.grad, torch.tensor([-0.25, 0.25]))


def test_an_agent_axis_remapped_keys_and_the_collectors_mask():
    data, real = steps(2, 6, 3, 1), torch.rand(2, 6) < 0.7
    team = {"v": data["next"], "r": data["reward"], "done": data["done"]}
    batch = {"red": {"v": data["value"]}, "next": {"red": team}, "collector": {"mask": real}}
    keys = {"value": ["red", "v"], "reward": ["red", "r"], "done": ["red", "done"]}
    estimator = rl_objectives.GAE(gamma=0.9, lmbda=0.7, keys=keys).set_keys(advantage=("red", "a"))
    mask = real[..., None, None].expand(2, 6, 3, 1)
    data["terminated"] = data["done"]
    expected = call(ours, "generalized_advantage_estimate", data, time_dim=1, mask=mask)[0]
    assert_close(estimator(TensorDict(batch, [2, 6]))["red", "a"], expected)


def test_a_critic_of_the_wrong_shape_is_named():
    _, batch = a_batch()
    batch["state_value"] = batch["next", "state_value"] = torch.zeros(4, 9)
    with pytest.raises(UsageError, match=r"'state_value' has shape \[4, 9\], expected \[4, 9, 1\]"):
        rl_objectives.GAE()(batch)


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=12), st.booleans())
def test_group_relative_advantages_equal_a_loop(ids, divide):
    ids, score = torch.tensor(ids) * 2**60, torch.randn(len(ids), 1).double()
    expected = torch.zeros_like(score)
    for group in ids.unique():
        own = score[ids == group]
        expected[ids == group] = (own - own.mean()) / (own.std() if divide and len(own) > 1 else 1)
    assert_close(ours.group_relative_advantage(score, ids, divide_by_std=divide), expected)


@pytest.mark.parametrize("reward", [0.0, 0.1, 1e6 / 3])
def test_a_group_of_equal_rewards_has_no_advantage(reward):
    score, ids = torch.full((7, 1), reward), torch.zeros(7, dtype=torch.int64)
    assert ours.group_relative_advantage(score, ids).tolist() == [[0]] * 7


def test_the_group_estimator_sums_real_rewards_and_spreads_the_advantage():
    mask = torch.tensor([[True, False], [True, True], [False, False]]).unsqueeze(-1)
    reward = torch.tensor([[1.0, NAN], [1.0, 4.0], [9.0, 9.0]]).unsqueeze(-1)
    batch = TensorDict({"mask": mask, "group_id": [4, 4, 4], "next": {"reward": reward}}, [3])
    out = rl_objectives.GroupRelativeEstimator(divide_by_std=False)(batch)
    assert out["advantage"][..., 0].tolist() == [[-2, 0], [2, 2], [0, 0]]


def test_the_estimators_work_without_numba():
    code = """if True:
        import sys
        sys.modules["numba"] = None
        import torch, rl_objectives.functional as f
        x = torch.ones(2, 1)
        assert f.td1_return_estimate(0.5, x, x, x < 0).tolist() == [[1.75], [1.5]]
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numba_is_imported_on_first_use():
    code = """if True:
        import sys, torch, rl_objectives
        rl_objectives.GAE(), rl_objectives.ClipPPOLoss
        assert "numba" not in sys.modules
        x = torch.ones(2, 1)
        rl_objectives.functional.td1_return_estimate(0.5, x, x, x < 0)
        assert "numba" in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@every_function
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same(name):
    data = steps(8, 300, 1)
    on_gpu = {key: x.cuda() if torch.is_tensor(x) else x for key, x in data.items()}
    assert_close(call(ours, name, on_gpu), call(ours, name, data), check_device=False)


def test_mistakes_that_would_be_silent():
    module, batch = a_batch()
    with pytest.raises(UsageError, match="give the module a critic_network"):
        rl_objectives.GAE()(batch)
    with pytest.raises(UsageError, match="no entry 'termnated'"):
        rl_objectives.GAE(value_network=module.critic_network, keys={"terminated": "termnated"})(
            batch
        )
    with pytest.raises(UsageError, match="every group has one episode"):
        rl_objectives.GroupRelativeEstimator()(batch.set("group_id", torch.arange(36).view(4, 9)))


@given(envs=st.integers(1, 4), steps=st.integers(1, 6), ending=st.sampled_from([0, 0.3, 1]))
def test_reused_values_are_the_critics_own(envs, steps, ending):
    critic = ActorCritic(Composite(observation=Unbounded(3)), Categorical(2)).critic_network
    seen, done = torch.randn(envs, steps + 1, 3), torch.rand(envs, steps, 1) < ending
    last = seen[:, 1:].where(~done, torch.randn(envs, steps, 3))
    following = {"observation": last, "reward": torch.ones(envs, steps, 1), "done": done}
    batch = TensorDict(observation=seen[:, :-1], next=following, batch_size=[envs, steps])
    expected = critic(batch["next"].copy())["state_value"]
    assert_close(rl_objectives.GAE(value_network=critic)(batch)["next", "state_value"], expected)


@pytest.mark.parametrize("kind", [rl_objectives.GAE, rl_objectives.TDLambdaEstimator])
def test_the_trace_passes_undimmed_through_a_step_that_was_not_a_decision(kind):
    done = column(False, False, True)
    following = {"state_value": column(99.0, 2, 0), "reward": column(1.0, 3, 8), "done": done}
    steps = {"state_value": column(0.0, 99, 2), "acted": column(True, False, True)}
    batch = kind(gamma=1.0, lmbda=0.5)(TensorDict({**steps, "next": following}, [3]))
    assert batch["advantage"][[0, 2], 0].tolist() == [(1 + 3 + 2 - 0) + 0.5 * 6, 8 - 2]


def test_leaving_one_out_compares_with_the_mean_of_the_others():
    score, groups = torch.tensor([1.0, 2, 6, 5, 7]), torch.tensor([0, 0, 0, 1, 1])
    found = ours.group_relative_advantage(score, groups, divide_by_std=False, leave_one_out=True)
    assert found.tolist() == [1 - 4, 2 - 3.5, 6 - 1.5, -2, 2]


def test_a_stock_critics_values_of_a_large_batch_are_those_of_each_step():
    """Most next values are taken from the step after, which here differs in one entry at times."""
    spec = Composite(observation=Composite(a=Unbounded(2), b=Categorical(3)))
    critic = ActorCritic(spec, Unbounded(1), hidden=[4], activation="elu").critic_network
    seen = spec.rand((100, 51))
    batch, following = seen[:, :-1].clone(), seen[:, 1:].clone()
    following["observation", "b"][::7, ::5] = 0
    done = torch.zeros(100, 50, 1, dtype=torch.bool)
    batch["next"] = following.copy().update({"reward": done.float(), "done": done})
    rl_objectives.GAE(value_network=critic)(batch)
    for valued, plain in ((batch, seen[:, :-1]), (batch["next"], following)):
        torch.testing.assert_close(valued["state_value"], critic(plain.copy())["state_value"])


def test_a_critic_of_images_sees_each_frame_once(monkeypatch):
    spec = Composite(observation=Bounded(0, 255, (8, 8), dtype=torch.uint8))
    critic, seen = ActorCritic(spec, Categorical(2)).critic_network, spec.rand((2, 7))
    done = torch.zeros(2, 6, 1, dtype=torch.bool)
    batch = seen[:, :-1].clone()
    batch["next"] = seen[:, 1:].clone().update({"reward": done.float(), "done": done})
    expected, rows = critic(batch["next"].copy())["state_value"], []
    convolve = torch.nn.functional.conv2d
    monkeypatch.setattr(
        "torch.nn.functional.conv2d", lambda x, *rest: rows.append(len(x)) or convolve(x, *rest)
    )
    assert_close(rl_objectives.GAE(value_network=critic)(batch)["next", "state_value"], expected)
    assert rows == [12] * 3 + [2] * 3  # through three layers
