"""torch optimizers whose state may have 8 bits: see docs/optimizers.md."""

from kernelsteps.optim.optimizers import SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop

__all__ = ["SGD", "AdEMAMix", "Adagrad", "Adam", "AdamW", "Lion", "RMSprop"]
