"""Using a trained run: evaluating, loading, exporting and filming its policy."""
