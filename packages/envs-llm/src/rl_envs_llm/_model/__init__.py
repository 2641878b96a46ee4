"""A Hugging Face language model as a policy: loading, sampling and scoring."""
