"""Load a reader's kernel as it was written: an ordinary .cu file with its host code, or PTX."""
