from rl_core import Component, hookimpl

_COMPONENTS = [
    ("loss", "ppo-clip", "ClipPPOLoss", "PPO with the clipped surrogate."),
    ("loss", "ppo-kl", "KLPENPPOLoss", "PPO with an adaptive KL penalty."),
    ("loss", "ppo", "PPOLoss", "The importance-weighted policy gradient, with no trust region."),
    ("loss", "a2c", "A2CLoss", "Advantage actor-critic."),
    ("loss", "reinforce", "ReinforceLoss", "The policy gradient on Monte Carlo returns."),
    ("loss", "grpo", "GRPOLoss", "The clipped surrogate on group-relative advantages."),
    ("loss", "cispo", "CISPOLoss", "As grpo, but it clips the weights and keeps every gradient."),
    ("loss", "sft", "SFTLoss", "Supervised fine-tuning: imitate the actions of the batch."),
    ("loss", "dpo", "DPOLoss", "Direct preference optimisation, on pairs of answers."),
    ("estimator", "gae", "GAE", "Generalised advantage estimation."),
    ("estimator", "td0", "TD0Estimator", "One-step returns."),
    ("estimator", "td1", "TD1Estimator", "Monte Carlo returns, bootstrapped where cut short."),
    ("estimator", "td-lambda", "TDLambdaEstimator", "Lambda-returns."),
    ("estimator", "vtrace", "VTrace", "Returns corrected for a policy that lags."),
    ("estimator", "group-relative", "GroupRelativeEstimator", "Returns against their group's."),
    ("estimator", "identity", "IdentityEstimator", "Adds nothing, for a loss that needs nothing."),
]


@hookimpl
def rl_components() -> list[Component]:
    return [
        Component(kind, name, f"rl_objectives:{target}", summary)
        for kind, name, target, summary in _COMPONENTS
    ]
