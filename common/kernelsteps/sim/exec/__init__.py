"""The simulated machine: threads, registers, memory, and the scheduler that runs them."""
