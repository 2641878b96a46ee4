"""What this plugin offers. Every rl-core command imports this file, so keep torch out of it."""

from rl_core import Component, hookimpl


@hookimpl
def rl_components():
    return [
        Component("module", "first-module", "first_module.module:ActorCritic", "An example module."),
        Component("recipe", "first-module", "first_module:recipe.toml", "Trains with that module."),
    ]
