"""Show measurements as tables, plots and a page."""
