"""The exercises of step 4."""

from kernelsteps.course.exercises.model import Exercise

EXERCISES: tuple[Exercise, ...] = ()
