"""The operators: argument checks, ladders, references and the choice of rung."""
