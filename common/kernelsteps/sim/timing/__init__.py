"""What a request to memory costs."""
