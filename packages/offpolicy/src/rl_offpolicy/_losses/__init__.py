"""Off-policy losses: a file for each algorithm, on the class in `base`."""
