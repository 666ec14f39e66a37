"""The in-memory dataset, and the versioned files that stages pass to each other."""
