"""What the notebooks call: listings, checks, races, pictures and exercises."""
