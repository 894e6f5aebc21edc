"""ks.profile and ks.estimate: a kernel's time, its limit, what to try next, its PTX and SASS."""
