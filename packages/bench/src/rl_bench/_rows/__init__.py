"""The benchmark rows, a module for each `benchmark` component."""
