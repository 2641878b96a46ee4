"""Loss terms and value estimators as pure functions of tensors.

A loss term takes tensors of one shape, and gives a value for each step; reducing is left to you.

An estimator's tensors have one shape, by default `[*batch, time, 1]`; `time_dim` names another
time axis. `gamma` and `lmbda` are numbers, or tensors with a value for each step.

- `terminated` stops bootstrapping: the next value is not read there, and may be NaN.
- `done` (or `terminated`) stops the trace. If `terminated` is not given, it is `done`.
- `mask` is false for steps that are not real. Their inputs are not read, their outputs are 0,
  and the step before them ends its trace as a truncation does.

For estimators, plain CPU tensors run a compiled loop, and all others a parallel scan.
"""

from rl_objectives._estimators.functions import (
    generalized_advantage_estimate,
    group_relative_advantage,
    td0_return_estimate,
    td1_return_estimate,
    td_lambda_return_estimate,
    vtrace_advantage_estimate,
)
from rl_objectives._losses.terms import clipped_surrogate, kl_estimate, value_loss

__all__ = [
    "clipped_surrogate",
    "generalized_advantage_estimate",
    "group_relative_advantage",
    "kl_estimate",
    "td0_return_estimate",
    "td1_return_estimate",
    "td_lambda_return_estimate",
    "value_loss",
    "vtrace_advantage_estimate",
]
