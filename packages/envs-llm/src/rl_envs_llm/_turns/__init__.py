"""Episodes of one turn or many: what ends a turn, who answers it, and how that is written."""
