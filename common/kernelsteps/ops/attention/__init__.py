"""Attention. `api` has ks.flash_attention, and `ladder` chooses the kernel."""
