"""Fine-tuning: prompts, and collecting groups of completions."""
