"""The diagnoses: races, divergent barriers, deadlocks and endless loops."""
