"""Policy-gradient losses. `terms` has the maths, and `base` what each does around its objective."""
