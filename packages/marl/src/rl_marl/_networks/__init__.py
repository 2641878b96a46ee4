"""Networks over tensors that have an agent axis."""
