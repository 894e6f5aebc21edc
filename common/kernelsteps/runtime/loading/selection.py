"""Choose the declarations that a kernel needs. All others are set aside, host code among them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from kernelsteps.runtime.loading.outline import Declaration
from kernelsteps.runtime.loading.program import Program
from kernelsteps.runtime.loading.tokens import Token, spellings

_DEVICE_SIDES = ("kernel", "device", "device variable")
_DEVICE_NAMESPACES = {"nvcuda", "cooperative_groups", "cuda", "cub", "nv"}
_CONDITIONS = {
    "ifdef __CUDA_ARCH__": True,
    "if defined __CUDA_ARCH__": True,
    "ifndef __CUDA_ARCH__": False,
    "if ! defined __CUDA_ARCH__": False,
}


class Selection:
    """What can be reached from some words, by names alone. So it may hold more than is needed.

    Without any such words, it starts from all of the device code. With None, it is everything.
    """

    def __init__(
        self, program: Program, roots: Iterable[str] | None, outside: Iterable[str]
    ) -> None:
        """`outside` has the words of the headers that are compiled as they are."""
        self.kept: set[Declaration] = set()
        self.words: set[str] = set()  # all that the kept declarations mention
        self._macros = program.macros
        self._by_name: dict[str, list[Declaration]] = defaultdict(list)
        if roots is None or not program.has_host_code:  # then every error shows
            self._keep(program.declarations())
            self._mention(roots or ())
            return
        usable = [one for one in program.declarations() if one.side not in ("host", "stray")]
        for declaration in usable:
            for name in declaration.names:
                self._by_name[name].append(declaration)
        for declaration in program.declarations():
            for name in self._specialized_by(declaration):
                self._by_name[name].append(declaration)

        roots = set(roots)
        self._mention({*roots, *outside})
        self._keep(one for one in usable if not one.names and one.side in ("device", "either"))
        # A pasted name cannot be followed, and kernels that share a variable need one module.
        shares = any(
            one.side == "device variable" and "__shared__" not in spellings(one.tokens)
            for one in self.kept
        )
        if not roots or shares:
            self._keep(one for one in usable if one.side in _DEVICE_SIDES)
        if "##" in self.words:
            self._keep(one for one in usable if one.side in ("device", "device variable"))
            self._keep(one for one in usable if one.side == "either" and self._may_be_pasted(one))

        namespaces = program.namespaces | _DEVICE_NAMESPACES | set(outside) | self._by_name.keys()
        libraries = (one for one in program.includes() if one.kind == "library" and one.path)
        namespaces |= {one.name.partition("/")[0] for one in libraries}  # as <cute/tensor.hpp> has
        self._keep(one for one in usable if one.side == "using" and _opens(one, namespaces))
        known = program.names
        self._keep(one for one in usable if one.side == "assertion" and self._holds(one, known))

    def _specialized_by(self, declaration: Declaration) -> list[str]:
        """The templates for which a macro may define a special case here.

        Without it the code would still compile, and take the general case.
        """
        words = spellings(declaration.tokens)
        if declaration.names or not (head := self._macros.template_heads(words)):
            return []
        if "__global__" not in head and not head & {"struct", "class", "constexpr"}:
            return []
        side = "kernel" if "__global__" in head else "either"
        return [
            name
            for name in head | words
            for one in self._by_name.get(name, ())
            if one.side == side and "template" in spellings(one.tokens)
        ]

    def _mention(self, words: Iterable[str]) -> None:
        pending = [frozenset(words)]
        while pending:
            new = self._macros.expanded(pending.pop()) - self.words
            self.words |= new
            reached = {one for word in new for one in self._by_name.get(word, ())} - self.kept
            self.kept |= reached
            pending += map(_words, reached)

    def _keep(self, declarations: Iterable[Declaration]) -> None:
        for declaration in list(declarations):
            self.kept.add(declaration)
            self._mention(_words(declaration))

    def _may_be_pasted(self, declaration: Declaration) -> bool:
        """Whether one of its names is a word that is mentioned, and then another or a number."""
        halves = ((name[:at], name[at:]) for name in declaration.names for at in range(len(name)))
        return any(a in self.words and (b in self.words or b.isdigit()) for a, b in halves)

    def _holds(self, assertion: Declaration, known: set[str]) -> bool:
        """Whether a static_assert is about things that are kept, and about nothing else."""
        words = _words(assertion)
        subjects = {word for word in words if word in known or word in self._macros}
        return bool(subjects) and subjects <= self.words


def _words(declaration: Declaration) -> frozenset[str]:
    tokens = _on_device(declaration.tokens)
    own = spellings(token for token in tokens if declaration.edits.get(token) != "")
    return own | spellings(declaration.included)


def _on_device(tokens: Iterable[Token]) -> Iterator[Token]:
    """Without the host's branch of each `#ifdef __CUDA_ARCH__`."""
    taken: list[bool | None] = []  # for each open #if, whether its branch is, if that is known
    for token in tokens:
        if token.command.startswith("if"):
            words = [part.text for part in token.parts if part.text not in ("(", ")")]
            taken.append(_CONDITIONS.get(" ".join(words)))
        elif token.command.startswith("el") and taken:
            taken[-1] = False if taken[-1] else None
        elif token.command == "endif" and taken:
            taken.pop()
        elif False not in taken:
            yield token


def _opens(directive: Declaration, namespaces: set[str]) -> bool:
    """Whether `using namespace` names one that device code has. `std` has none within it."""
    path = [token.text for token in directive.tokens if token.kind == "word"][2:]
    return path == ["std"] or (bool(path) and path[0] != "std" and path[0] in namespaces)
