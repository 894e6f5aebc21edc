"""What notebooks and the command line call: listings, checks, races, plots and pictures."""
