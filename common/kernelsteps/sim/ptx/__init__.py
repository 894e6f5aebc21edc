"""Parse PTX: its modules, its operands and its types."""
