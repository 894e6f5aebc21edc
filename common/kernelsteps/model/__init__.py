"""A Llama on the course's kernels: reading one from its files, and running it."""
