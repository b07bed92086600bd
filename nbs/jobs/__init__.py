"""The notebooks that papermill runs, one run per shard."""
