"""The small operators' backward passes. Autograd calls them, with arguments that it has checked.

A gradient that is not wanted comes back as an empty array.
"""
