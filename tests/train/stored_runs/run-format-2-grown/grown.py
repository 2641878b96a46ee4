from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4))

    def forward(self, observation):
        return self.layers(observation)


class Grow:
    def rl_iteration_end(self, run):
        run.components["loss"].entropy_coeff /= 2
        encoder = next(x for x in run.components["module"].modules() if isinstance(x, Encoder))
        if len(encoder.layers) == 1:
            encoder.layers.extend([nn.Tanh(), nn.Linear(4, 4)])
