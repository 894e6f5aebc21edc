"""Search for the fastest way to compute a product on this card, and remember it."""
