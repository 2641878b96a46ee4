"""The core's own components, offered as any plugin's are."""

from rl_core._plugins.hooks import Component, hookimpl

COMMANDS = [
    Component(
        "command",
        "list-plugins",
        "rl_core._commands.describe:list_plugins",
        "List the installed plugins and their components.",
    ),
    Component(
        "command",
        "describe",
        "rl_core._commands.describe:describe",
        "Show a component's docs and options.",
    ),
    Component(
        "command",
        "new-plugin",
        "rl_core._commands.new_plugin:new_plugin",
        "Start a plugin of your own.",
    ),
    Component(
        "command",
        "check-plugin",
        "rl_core._commands.check_plugin:check_plugin",
        "Check a plugin's components.",
    ),
]


@hookimpl
def rl_components() -> list[Component]:
    return [
        *COMMANDS,
        Component(
            "module",
            "actor-critic",
            "rl_core.nn:ActorCritic",
            "A policy and a value function, sized from the env's specs.",
        ),
        Component(
            "module",
            "recurrent",
            "rl_core.nn:RecurrentActorCritic",
            "The same with a GRU, for tasks that need memory.",
        ),
    ]
