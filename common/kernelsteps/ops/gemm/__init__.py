"""Dense matrix products. `api` has the functions, and `dispatch` chooses the kernel."""
