"""What a run keeps and shows: its folder, metrics, checkpoints and progress."""
