"""Value estimators: `functions` has the maths, and `modules` applies it to batches."""

import lazy_loader

# Pickles from version 0.1.0 look for these classes here.
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "modules": [
            "GAE",
            "GroupRelativeEstimator",
            "TD0Estimator",
            "TD1Estimator",
            "TDLambdaEstimator",
            "VTrace",
        ]
    },
)
