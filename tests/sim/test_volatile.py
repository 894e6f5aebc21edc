"""`volatile` serves for flags, and hides no race on data, in shared and in global memory."""

import pytest

from tests.sim.support import diagnosis, kernel, zeros

PLACES = {"shared": "__shared__ int s; int* p = &s;", "global": "int* p = x + 1;"}
START = "volatile int& m = *p; if (t == 0) m = 0; __syncthreads();\n"
# For one block of 64 threads. `m` is volatile, starts as 0, and lies at `p`.
RACES = {
    "a maximum": "if (64 - t > m) m = 64 - t;",
    "a maximum in a loop": "for (int i = t; i < 200 + x[2]; i += 64) if (i > m) m = i;",
    "a maximum of two warps, one after the other": (
        "if (t == 0 && m < 3) m = 3;\n__syncwarp();\nif (t == 32 && m < 5) m = 5;"
    ),
    "two stores": "if (t == 0) m = 1;\n__syncwarp();\nif (t == 32) m = 2;",
    "a total that is read too early": "atomicAdd(p, 1); if (t == 0) x[0] = m;",
    "a total that is read before another warp adds": (
        "if (t == 0) x[0] = m;\n__syncwarp();\nif (t == 32) atomicAdd(p, 1);"
    ),
}
# The body, and `m` after it.
CORRECT = {
    "one value": ("if (t % 2) m = 7;\n__syncwarp();\nif (t == 32) m = 7;", 7),
    "stores with a barrier between": ("if (t == 0) m = 1; __syncthreads(); if (t == 32) m = 2;", 2),
    "a look that saves an atomic": ("if (t > m) atomicMax(p, t);", 63),
    "a total after a barrier": ("atomicAdd(p, 1); __syncthreads(); x[2 + t] = m;", 64),
    "a count that has been waited for": ("atomicAdd(p, 1); while (m < 64) {}\nx[2 + t] = m;", 64),
    "a count that the last ticket reads": ("if (atomicAdd(p, 1) == 63) x[2] = m;", 64),
    "taking turns": ("if (t % 16 == 0) { while (m != t) {}\nm = t + 16; }", 64),
    "a lock that a store opens": ("if (t % 16 == 0) { while (atomicCAS(p, 0, 1)) {}\nm = 0; }", 0),
    "relaxed stores": (
        'asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(p), "r"(t) : "memory");\n'
        "__syncthreads(); if (t == 0) m = 1;",
        1,
    ),
}


def launch(place, body):
    code = f"{PLACES[place]} {START}{body}\n__syncthreads(); if (t == 0) x[0] = m;"
    kernel(code).simulate((1,), (64,), (x := zeros(66),))
    return x[0]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", RACES)
def test_race(name, place):
    error = diagnosis(launch, place, RACES[name])
    assert (error.diagnosis, "`volatile`" in str(error)) == ("data race", True), str(error)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", CORRECT)
def test_no_race(name, place):
    body, expected = CORRECT[name]
    assert launch(place, body) == expected


def test_a_maximum_of_the_first_and_the_last_block():
    body = "if ((t == 0 || t == gridDim.x * 64 - 1) && t + 1 > *x) *x = t + 1;"
    error = diagnosis(kernel(body, "volatile int* x").simulate, (300,), (64,), (zeros(),))
    assert error.diagnosis == "data race"
