"""Launches that are timed on a card, to hold the estimates against."""
