"""The exercises of step 3."""

from kernelsteps.course.exercises.model import Exercise

EXERCISES: tuple[Exercise, ...] = ()
