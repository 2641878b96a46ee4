"""MAPPO on MPE's spread as a tensor env: against the same on PettingZoo, and on JaxMARL's env."""

import functools
from itertools import pairwise
from typing import Any

from rl_bench._harness.side import Rows, Side
from rl_bench._rows.compiled import Recipe, import_jax, steady
from rl_bench._rows.work import Work, training_row

_RECIPE, _BATCHES = "mpe-spread-tensor-mappo", 4
_PLAIN = {"module.normalize_observations": False, "learner.reward_scale": 1.0}
_SMALL = {"env.num_envs": 16, "collector.steps": 128, "learner.minibatch_size": 512}
_LARGE = {"env.num_envs": 1024, "learner.minibatch_size": 6400, "module.hidden": [128, 128]}


def rows() -> Rows:
    return {
        "MAPPO, against PettingZoo": functools.partial(_row, {}, _pettingzoo, 50),
        "MAPPO, 16 envs": functools.partial(_row, _PLAIN | _SMALL, _jaxmarl, 1.2),
        "MAPPO, 128 envs": functools.partial(_row, _PLAIN, _jaxmarl, 1.2),
        "MAPPO, 1,024 envs, 128x128": functools.partial(_row, _PLAIN | _LARGE, _jaxmarl, 1.2),
    }


def _row(changes: dict[str, Any], peer: Any, target: float) -> dict[str, Any]:
    batches = _BATCHES if peer is _jaxmarl else 1
    ours, recipe, close = steady(_RECIPE, changes, batches)
    closers = [close]
    theirs = functools.partial(peer, recipe, closers)
    return training_row(ours, theirs, target, close=lambda: [each() for each in closers])


def _pettingzoo(recipe: Recipe, closers: list[Any]) -> dict[str, Side]:
    env = {"name": "pettingzoo", "id": "mpe2.simple_spread_v4"}
    train, _, close = steady(recipe | {"env": env}, {"env.num_envs": recipe["env"]["num_envs"]}, 1)
    closers.append(close)
    return {"ours on PettingZoo": train}


def _jaxmarl(recipe: Recipe, closers: list[Any]) -> dict[str, Side]:
    """Its package has envs but no trainer. So this is our algorithm, as one loop in JAX."""
    jax = import_jax(recipe["device"])
    import jaxmarl
    import optax

    jnp, random, scan = jax.numpy, jax.random, jax.lax.scan
    env, learner = jaxmarl.make("MPE_simple_spread_v3"), recipe["learner"]
    envs, steps = recipe["env"]["num_envs"], recipe["collector"]["steps"]
    gamma, lmbda = recipe["estimator"]["gamma"], recipe["estimator"]["lmbda"]
    clip, hidden = recipe["loss"]["clip_epsilon"], recipe["module"]["hidden"]
    optimizer = optax.chain(
        optax.clip_by_global_norm(recipe["optimizer"]["max_grad_norm"]),
        optax.adam(learner["learning_rate"]),
    )

    def layers(*sizes: int) -> list[Any]:
        draw = jax.nn.initializers.orthogonal()
        return [(draw(random.key(0), shape), jnp.zeros(shape[1])) for shape in pairwise(sizes)]

    def mlp(weights: list[Any], x: Any) -> Any:
        for matrix, bias in weights[:-1]:
            x = jnp.tanh(x @ matrix + bias)
        return x @ weights[-1][0] + weights[-1][1]

    def stacked(by_agent: dict[str, Any]) -> Any:
        return jnp.stack([by_agent[agent] for agent in env.agents], 1)

    def evaluate(weights: Any, seen: Any) -> tuple[Any, Any]:
        """Each agent's log-probabilities, and its value from all the observations."""
        logits = mlp(weights["actor"], seen.reshape(-1, 18)).reshape(len(seen), 3, 5)
        return jax.nn.log_softmax(logits), mlp(weights["critic"], seen.reshape(len(seen), -1))

    def taken(log_probs: Any, action: Any) -> Any:
        return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]

    def act(carry: Any, key: Any) -> tuple[Any, Any]:
        weights, seen, state = carry
        log_probs, value = evaluate(weights, seen)
        keys = random.split(key, envs + 1)
        action = random.categorical(keys[0], log_probs)
        actions = dict(zip(env.agents, action.T, strict=True))
        following, state, reward, done, _ = jax.vmap(env.step)(keys[1:], state, actions)
        step = seen, action, taken(log_probs, action), value, stacked(reward), stacked(done)
        return (weights, stacked(following), state), step

    def look_back(carry: Any, step: Any) -> tuple[Any, Any]:
        (advantage, ahead), (value, reward, done) = carry, step
        advantage = reward - value + gamma * (1 - done) * (ahead + lmbda * advantage)
        return (advantage, value), advantage

    def loss(weights: Any, seen: Any, action: Any, old: Any, advantage: Any, target: Any) -> Any:
        log_probs, value = evaluate(weights, seen)
        ratio = jnp.exp(taken(log_probs, action) - old)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return (
            jnp.square(value - target) - gain - recipe["loss"]["entropy_coeff"] * entropy
        ).mean()

    def train_batch(carry: Any, key: Any) -> tuple[Any, None]:
        weights, moments, seen, state = carry
        acting, shuffling = random.split(key)
        (_, seen, state), batch = scan(act, (weights, seen, state), random.split(acting, steps))
        last = evaluate(weights, seen)[1]
        _, advantage = scan(look_back, (jnp.zeros_like(last), last), batch[3:], reverse=True)
        data = [x.reshape(-1, *x.shape[2:]) for x in (*batch[:3], advantage, advantage + batch[3])]

        def update(carry: Any, rows: Any) -> tuple[Any, None]:
            gradient = jax.grad(loss)(carry[0], *(x[rows] for x in data))
            change, moments = optimizer.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], change), moments), None

        orders = [
            random.permutation(x, envs * steps) for x in random.split(shuffling, learner["epochs"])
        ]
        minibatches = jnp.stack(orders).reshape(-1, learner["minibatch_size"])
        (weights, moments), _ = scan(update, (weights, moments), minibatches)
        return (weights, moments, seen, state), None

    weights = {"actor": layers(18, *hidden, 5), "critic": layers(54, *hidden, 3)}
    seen, state = jax.vmap(env.reset)(random.split(random.key(0), envs))
    carry = weights, optimizer.init(weights), stacked(seen), state
    go_on = jax.jit(lambda carry, key: scan(train_batch, carry, random.split(key, _BATCHES))[0])

    def train() -> Work:
        nonlocal carry
        before = int(optax.tree.get(carry[1], "count"))
        carry = jax.block_until_ready(go_on(carry, random.key(before)))
        return Work(_BATCHES * envs * steps, int(optax.tree.get(carry[1], "count")) - before)

    train()  # the second call is compiled anew, for the dtypes that the first gives
    return {"JaxMARL": train}
