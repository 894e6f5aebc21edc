"""The exercises of step 5."""

from kernelsteps.course.exercises.model import Exercise

EXERCISES: tuple[Exercise, ...] = ()
