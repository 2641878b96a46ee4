"""What this plugin offers. Every rl-core command imports this file, so keep torch out of it."""

from rl_core import Component, hookimpl


@hookimpl
def rl_components():
    return [
        Component("env", "first-env", "first_env.env:Corridor", "An example env."),
        Component("recipe", "first-env", "first_env:recipe.toml", "Trains with that env."),
    ]
