"""Tasks on MuJoCo's batched simulation."""
