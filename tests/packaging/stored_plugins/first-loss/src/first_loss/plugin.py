"""What this plugin offers. Every rl-core command imports this file, so keep torch out of it."""

from rl_core import Component, hookimpl


@hookimpl
def rl_components():
    return [
        Component("loss", "first-loss", "first_loss.loss:PenaltyLoss", "An example loss."),
        Component("recipe", "first-loss", "first_loss:recipe.toml", "Trains with that loss."),
    ]
