from rl_core import hookimpl
@hookimpl
def rl_components(): return []
