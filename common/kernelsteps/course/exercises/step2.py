"""The exercises of step 2."""

from kernelsteps.course.exercises.model import Exercise

EXERCISES: tuple[Exercise, ...] = ()
