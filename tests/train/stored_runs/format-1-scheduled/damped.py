from rl_core.nn import ActorCritic


class Damped(ActorCritic):
    def __init__(self, observation_spec, action_spec, gain: float = 1.0):
        super().__init__(observation_spec, action_spec, hidden=[4], distribution="tanh-normal")
        self.gain = gain

    def get_dist(self, td):
        return super().get_dist(td.copy().set("observation", td["observation"] * self.gain))
