"""The on-policy learner, and the optimisers that every learner uses."""
