"""Compiling an update or a stretch of acting into one graph, with nothing frozen into it.

`function.py` is the place to start: it uses `state.py` to find what Python state a function reads,
`symbols.py` to make its numbers inputs of the graph, and `inductor.py` to turn that into code.
"""
