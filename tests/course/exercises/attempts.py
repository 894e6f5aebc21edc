"""A reader's attempt, made by changing an exercise's solution."""

from kernelsteps.course.exercises import catalogue, files, judge


def attempt(name, *changes):
    """The outcome of the solution with each (old, new) replaced."""
    exercise = catalogue.named(name)
    code = files.solution(exercise)
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    return judge.judge(exercise, code)
