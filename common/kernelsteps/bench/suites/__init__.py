"""For each operator, the problems on which it is checked and timed, and its peers."""
