"""Small games whose best play is known, each as a PettingZoo env."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Game(ParallelEnv):
    """Subclasses write `see(agent)`, and `play(actions)`, which gives the rewards and who ends."""

    metadata = {"name": "game"}  # noqa: RUF012
    possible_agents = ("agent_0", "agent_1")
    width, choices = 1, 2
    rng = None

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (self.width,))

    def action_space(self, agent):
        return spaces.Discrete(self.choices)

    def reset(self, seed=None, options=None):
        if seed is not None or self.rng is None:
            self.rng = np.random.default_rng(seed)
        self.time, self.agents = 0, list(self.possible_agents)
        self.start()
        return {x: self.see(x) for x in self.agents}, {x: {} for x in self.agents}

    def start(self):
        pass

    def see(self, agent):
        return np.full(self.width, self.time, np.float32)

    def step(self, actions):
        present, self.time = self.agents, self.time + 1
        rewards, ending = self.play(actions)
        rewards = rewards if isinstance(rewards, dict) else dict.fromkeys(present, rewards)
        self.agents = [x for x in present if x not in ending]
        ended, never = {x: x in ending for x in present}, dict.fromkeys(present, False)
        return {x: self.see(x) for x in present}, rewards, ended, never, {x: {} for x in present}


class TwoStep(Game):
    """Rashid et al. 2018: agent 0 picks a room. One pays 7, and the other [[0, 1], [1, 8]]."""

    width = 3
    state_space = spaces.Box(0, 1, (3,))

    def start(self):
        self.room = 0

    def state(self):
        return np.eye(3, dtype=np.float32)[self.room]

    def see(self, agent):
        return self.state()

    def play(self, actions):
        first, second = actions.values()
        if self.time == 1:
            self.room = 1 + first
            return 0, ()
        return 7 if self.room == 1 else [[0, 1], [1, 8]][first][second], self.agents


class Differ(Game):
    """Both see the same, and earn 1 for differing."""

    def play(self, actions):
        return float(len(set(map(int, actions.values()))) > 1), self.agents


class Dials(Game):
    """Each earns most at seven tenths of its range."""

    def __init__(self, high):
        self.high = high

    def action_space(self, agent):
        return spaces.Box(0, self.high, (1,))

    def play(self, actions):
        return {k: -abs(x.item() / self.high - 0.7) for k, x in actions.items()}, self.agents


class Remember(Game):
    """Each is shown a bit of its own, and must repeat it 4 steps later. Both must be right."""

    width = 2

    def start(self):
        self.bits = {x: int(self.rng.integers(2)) for x in self.agents}

    def see(self, agent):
        return np.float32([(2 * self.bits[agent] - 1) * (self.time == 0), self.time == 4])

    def play(self, actions):
        return (float(actions == self.bits), self.agents) if self.time == 5 else (0, ())


class Sacrifice(Game):
    """Agent 0 either takes 1, or dies at once so that agent 1 gets 10 two steps later."""

    def play(self, actions):
        if self.time == 1:
            self.died = actions["agent_0"] == 1
            return {"agent_0": float(not self.died)}, ["agent_0"] * int(self.died)
        if self.time == 2:
            return 0, ()
        return {"agent_1": 10.0 * self.died}, self.agents


class Martyrs(Game):
    """Each living agent is paid the team's reward: 1, or 1.5 if agent 0 has chosen to die."""

    def play(self, actions):
        if self.time == 1:
            self.died = actions["agent_0"] == 1
            return 0, ["agent_0"] * int(self.died)
        return 1 + 0.5 * self.died, self.agents


class Shirker(Martyrs):
    """Each is paid for itself: 1 and 0.5, or the survivor 1.25. Dying costs the team 0.25."""

    def play(self, actions):
        if self.time == 1:
            return super().play(actions)
        return {"agent_1": 1.25} if self.died else {"agent_0": 1.0, "agent_1": 0.5}, self.agents


class OneReward(gymnasium.Env):
    """Three agents get one reward: 2 if agent 0 has the first two die in step 1, and else 1."""

    observation_space = spaces.Tuple([spaces.Box(0, 9, (1,))] * 3)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 3)

    def reset(self, seed=None, options=None):
        self.died = None
        return (np.zeros(1, np.float32),) * 3, {}

    def step(self, action):
        if self.died is None:
            self.died = bool(action[0])
            return (np.float32([1 + self.died]),) * 3, 0.0, [self.died] * 2 + [False], False, {}
        return (np.float32([3]),) * 3, 1.0 + self.died, [not self.died] * 2 + [True], False, {}


class TwoOnTwo(Game):
    """The side whose choices add up to more wins 1 from the other."""

    possible_agents = ("red_0", "red_1", "blue_0", "blue_1")

    def play(self, actions):
        signs = {agent: 1 if agent.startswith("red") else -1 for agent in actions}
        lead = np.sign(sum(signs[agent] * action for agent, action in actions.items()))
        return {agent: float(lead * sign) for agent, sign in signs.items()}, self.agents


class Unlike(Game):
    """The scout sees 3 numbers and has 2 choices. The runner sees 1, and has 3. It pays to both."""

    possible_agents = ("scout", "runner")
    payoffs = ((0, 1, 1), (0, 1, 3))

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (3 if agent == "scout" else 1,))

    def action_space(self, agent):
        return spaces.Discrete(len(self.payoffs) if agent == "scout" else 3)

    def see(self, agent):
        return np.ones(self.observation_space(agent).shape, np.float32)

    def play(self, actions):
        return self.payoffs[actions["scout"]][actions["runner"]], self.agents


class Tangled(Unlike):
    """How an agent's choices rank depends on the other's."""

    payoffs = ((8, 0, 2), (0, 3, -2), (2, -2, 3))


class Whisper(Game):
    """Each sees a bit, and is paid for choosing the other's."""

    def start(self):
        self.bits = {x: int(self.rng.integers(2)) for x in self.agents}

    def see(self, agent):
        return np.float32([2 * self.bits[agent] - 1])

    def play(self, actions):
        wanted = reversed(self.bits.values())
        return {
            x: float(actions[x] == bit) for x, bit in zip(self.agents, wanted, strict=True)
        }, self.agents


class Meet(Game):
    """Each is paid for a force near what the other sees, which only a joint critic can explain."""

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def start(self):
        self.goals = {x: self.rng.uniform(-0.8, 0.8) for x in self.agents}

    def see(self, agent):
        return np.float32([self.goals[agent]])

    def play(self, actions):
        misses = [abs(actions[x][0] - self.goals[x]) for x in self.agents]
        return dict(zip(self.agents, [-x for x in reversed(misses)], strict=True)), self.agents


class Duel(Game):
    """Two teams of one. The higher choice wins 1 from the other."""

    possible_agents, choices = ("red", "blue"), 3

    def play(self, actions):
        won = float(np.sign(actions["red"] - actions["blue"]))
        return {"red": won, "blue": -won}, self.agents


class TakingTurns(Game):
    """A parallel env in which the waiting player's mask allows nothing."""

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(-9, 9, (1,)), action_mask=spaces.MultiBinary(2))

    def see(self, agent):
        turn = self.possible_agents[self.time % 2] == agent
        return {"observation": super().see(agent), "action_mask": np.int8([turn, turn])}

    def play(self, actions):
        if self.time == 1:
            self.first = actions["agent_0"]
        ending = self.agents if self.time == 4 else ()
        return {"agent_0": float(self.time == 4 and self.first)}, ending


class Pictured(Duel):
    """Its global state is an image."""

    def __init__(self, side=12):
        self.state_space = spaces.Box(0, 255, (side, side, 3), np.uint8)

    def state(self):
        return self.rng.integers(256, size=self.state_space.shape, dtype=np.uint8)


class Tupled(gymnasium.Env):
    """Agent `i` earns its action, and ends after `i + 1` steps."""

    observation_space = spaces.Tuple([spaces.Box(0, 9, (1,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def __init__(self, bonus=0):
        self.bonus = bonus

    def reset(self, seed=None, options=None):
        self.time = 0
        return (np.zeros(1, np.float32),) * 2, {"action_mask": [[1, 1, 0], [0, 0, 1]]}

    def step(self, action):
        self.time += 1
        info = {"action_mask": [[1, 1, 0], [0, 0, 1]], "time": self.time}
        rewards, ended = [x + self.bonus for x in action], [True, self.time == 2]
        return (np.float32([self.time]),) * 2, rewards, ended, False, info


def game(name, **options):
    return {"name": "pettingzoo", "id": f"team_games:{name}", "num_envs": 8, **options}


def on_policy(env, frames, **module):
    return {
        "frames": frames,
        "compile": False,
        "env": env,
        "module": {"hidden": [32], **module},
        "collector": {"steps": 20},
        "loss": {"normalize_advantage": True},
        "learner": {"learning_rate": 0.01, "minibatch_size": 80},
    }


def off_policy(env, frames, loss, **module):
    targets = {"tau": 1.0, "target_update_interval": 20}
    return {
        "frames": frames,
        "compile": False,
        "env": env,
        "module": {"hidden": [32], "init_random_frames": 64, **module},
        "loss": {"name": loss, **targets},
        "buffer": {"batch_size": 64},
        "storage": {"max_size": 5000},
        "learner": {"learning_rate": 0.01, "learning_starts": 64, "updates_per_frame": 0.25},
    }
