"""Results: their files, statistics, comparisons, tables and charts."""
