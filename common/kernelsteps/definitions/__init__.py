"""JSON definitions: state a workload once, and hold any kernel against it."""
