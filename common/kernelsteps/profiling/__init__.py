"""ks.profile: what limits a kernel, what to try next, and its PTX and SASS."""
