"""Value estimators: `functions` has the maths, and `modules` applies it to batches."""
