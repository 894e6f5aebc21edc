"""The exercises of step 7."""

from kernelsteps.course.exercises.model import Exercise

EXERCISES: tuple[Exercise, ...] = ()
