"""What a request to memory costs, and how long a launch would take: see docs/estimates.md."""
