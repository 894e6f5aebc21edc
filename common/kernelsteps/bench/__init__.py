"""The benchmarks: `kernelsteps run`, the studies, and ks.benchmark."""
