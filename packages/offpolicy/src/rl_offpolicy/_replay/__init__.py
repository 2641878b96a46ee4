"""The replay buffer, with its storages, samplers, files and datasets."""
