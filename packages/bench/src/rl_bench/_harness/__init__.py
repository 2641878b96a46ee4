"""Running benchmarks: timing rows, comparing installations, and learning over seeds."""
