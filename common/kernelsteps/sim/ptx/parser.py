"""Parse a PTX module into functions, variables and instructions, each with its source line."""

import math
import os
import re
from dataclasses import dataclass, field

from kernelsteps.sim.faults import Unsupported

Position = tuple[int, int]  # a file's number, and a line in it


@dataclass(frozen=True, eq=False)
class Variable:
    """A register, a parameter, or a variable in memory."""

    name: str
    space: str
    type: str
    size: int  # 0 for an array without a length
    alignment: int
    initializer: str = ""


@dataclass(eq=False)
class Scope:
    """The names declared between a pair of braces. Inline assembly repeats its own in each."""

    parent: "Scope | None" = None
    names: dict[str, Variable | int] = field(default_factory=dict)  # a label is an index
    ranges: dict[str, tuple[int, Variable]] = field(default_factory=dict)  # such as %r<9>

    def find(self, name: str) -> Variable | int | None:
        """What the name stands for here."""
        if name in self.names:
            return self.names[name]
        for prefix, (count, model) in self.ranges.items():
            digits = name.removeprefix(prefix)
            if name.startswith(prefix) and digits.isdecimal() and int(digits) < count:
                self.names[name] = Variable(name, "reg", model.type, model.size, model.size)
                return self.names[name]
        return self.parent.find(name) if self.parent else None


@dataclass(frozen=True)
class Instruction:
    """`@guard opcode operands;`. The guard and the operands are parsed when they are decoded."""

    guard: str
    opcode: str
    operands: str
    scope: Scope
    positions: tuple[Position, ...]  # its line, then those that it was inlined into
    handwritten: bool  # whether it stood in an asm statement
    line: int  # in the PTX


@dataclass(eq=False)
class Function:
    """A kernel or a device function. One that is only declared has no instructions."""

    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    attributes: dict[str, tuple[int, ...]]  # such as maxntid
    instructions: list[Instruction] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)  # in memory


@dataclass
class Module:
    """All that one compilation gave."""

    functions: dict[str, Function] = field(default_factory=dict)
    scope: Scope = field(default_factory=Scope)
    files: dict[int, str] = field(default_factory=dict)


_COMMENT = re.compile(r'("[^"\n]*")|// (begin|end) inline asm|//[^\n]*|/\*.*?\*/', re.DOTALL)
_PIECE = re.compile(
    r"""\s*(?:
      (?:@(?P<guard>!?\s*[\w%$]+)\s+)?
        (?P<opcode>[a-z]\w*(?:\s*\.\w+(?:::\w+)*)*)(?![\w$]|\s*:)(?P<operands>[^;]*);
    | \.loc\s+(?P<loc>\d+\s+\d+\s+\d+)(?:[^\n]*inlined_at\s+(?P<caller>\d+\s+\d+\s+\d+))?[^\n]*
    | \.asm_(?P<asm>begin|end)
    | (?P<brace>[{}])
    | (?P<label>[\w$%]+)\s*:(?:\s*\.(?:callprototype|calltargets)[^;]*;)?
    | (?P<list>\.branchtargets[^;]*);
    | \.file\s+(?P<file>\d+)\s+"(?P<path>[^\n]*)"[^\n"]*
    | \.(?:version|target|address_size)\s[^\n]* | \.section\s[^{]*\{[^}]*\} | \.pragma\s[^;]*; | ;
    | (?:\.(?:visible|extern|weak|common)\s+)*(?:
        \.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*
          (?:\((?P<parameters>[^)]*)\))?(?P<attributes>[^{;]*)(?P<body>[{;])
      | (?P<declaration>\.(?:reg|param|local|shared|global|const)\b[^;]*);
    ))""",
    re.VERBOSE | re.ASCII,
)
_DECLARATION = re.compile(r"\s*\.(\w+)((?:\s*\.align\s+\d+|\s*\.\w+(?:\(\S*\))?)+)(.*)", re.DOTALL)
_DECLARED = re.compile(r"\s*([\w%$]+)\s*(?:<(\d+)>)?((?:\s*\[\d*\])*)\s*", re.ASCII)


def _declared(text: str) -> list[tuple[Variable, int | None]]:
    """Each variable in a declaration, and its count if it is a range of registers."""
    head, _, initializer = text.partition("=")
    refusal = Unsupported(f"the declaration `{' '.join(head.split())}`")
    if not (match := _DECLARATION.fullmatch(head)):
        raise refusal
    space, qualifiers, names = match.groups()
    kind = re.search(r"\.(pred|[busf](8|16|32|64|128)(x2)?)\b", qualifiers)
    if not kind or re.search(r"\.v\d", qualifiers):
        raise refusal
    item = int(kind[2] or 8) // 8 * (2 if kind[3] else 1)
    aligned = re.search(r"\.align\s+(\d+)", qualifiers.partition(".ptr")[0])
    found = []
    for one in map(_DECLARED.fullmatch, names.split(",")):
        if not one:
            raise refusal
        size = item * math.prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", one[3]))
        alignment = int(aligned[1]) if aligned else item
        variable = Variable(one[1], space, kind[1], size, alignment, initializer.strip())
        found.append((variable, int(one[2]) if one[2] else None))
    return found


def _header(match: re.Match[str]) -> Function:
    def listed(text: str | None) -> list[Variable]:
        return [_declared(item)[0][0] for item in (text or "").split(",") if item.strip()]

    attributes = {
        name: tuple(map(int, re.findall("[0-9]+", values)))
        for name, values in re.findall(r"\.(\w+)([\d\s,]*)", match["attributes"])
    }
    results, parameters = listed(match["results"]), listed(match["parameters"])
    return Function(match["name"], match["kind"] == "entry", results, parameters, attributes)


def unescaped(path: str) -> str:
    """PTX has a path's bytes as C would, with octal escapes."""
    return os.fsdecode(path.encode().decode("unicode_escape").encode("latin-1"))


class _Parser:
    def __init__(self) -> None:
        self.module = Module()
        self.scope = self.module.scope
        self.function: Function | None = None
        self.chains: dict[tuple[int, ...], tuple[Position, ...]] = {}
        self.positions: tuple[Position, ...] = ()
        self.handwritten = False
        self.line = 1

    def take(self, match: re.Match[str]) -> None:
        function = self.function
        if match["opcode"] and function:
            parts = match["guard"] or "", "".join(match["opcode"].split()), match["operands"]
            function.instructions.append(
                Instruction(*parts, self.scope, self.positions, self.handwritten, self.line)
            )
        elif match["loc"]:
            self._locate(match["loc"], match["caller"] or "")
        elif match["asm"]:
            self.handwritten = match["asm"] == "begin"
        elif match["brace"] == "{" and function:
            self.scope = Scope(self.scope)
        elif match["brace"] == "}" and self.scope.parent:
            self.scope = self.scope.parent
            self.function = function if self.scope.parent else None
        elif match["label"] and function:
            self.scope.names[match["label"]] = len(function.instructions)
        elif match["list"] and self.scope.names:  # the label just before names this list
            name = next(reversed(self.scope.names))
            targets = match["list"].removeprefix(".branchtargets")
            self.scope.names[name] = Variable(name, "labels", "", 0, 1, targets)
        elif match["file"]:
            self.module.files[int(match["file"])] = unescaped(match["path"])
        elif match["kind"] and not function:
            self._begin(_header(match), match["body"] == "{")
        elif match["declaration"]:
            self._declare(match["declaration"])
        elif match.lastgroup:
            raise Unsupported(f"`{match[0].strip()}` in this place")

    def _locate(self, place: str, caller: str) -> None:
        key = tuple(map(int, place.split()))
        callers = self.chains.get(tuple(map(int, caller.split())), ())
        self.chains[key] = ((key[0], key[1]), *callers)
        if key[1]:  # line 0 marks code that belongs to no line, and it stays with the one before
            self.positions = self.chains[key]

    def _begin(self, function: Function, has_body: bool) -> None:
        if not has_body:
            self.module.functions.setdefault(function.name, function)
            return
        self.module.functions[function.name] = self.function = function
        self.scope = Scope(self.scope)
        self.scope.names |= {one.name: one for one in (*function.results, *function.parameters)}

    def _declare(self, text: str) -> None:
        for variable, count in _declared(text):
            if count is not None:
                self.scope.ranges[variable.name] = count, variable
                continue
            self.scope.names[variable.name] = variable
            if self.function and variable.space != "reg":
                self.function.variables.append(variable)


def _uncommented(match: re.Match[str]) -> str:
    return match[1] or (f" .asm_{match[2]} " if match[2] else " " + "\n" * match[0].count("\n"))


def parse(text: str) -> Module:
    """Raises Unsupported at whatever it cannot read.

    PTX without `.loc` lines counts as written by hand, and as its own source, which is file 0.
    """
    text = _COMMENT.sub(_uncommented, text).rstrip()
    parser, position = _Parser(), 0
    has_source, counted = bool(re.search(r"\.loc\s", text)), 0
    while position < len(text):
        if not (match := _PIECE.match(text, position)):
            raise Unsupported(f"the statement `{text[position:].lstrip().splitlines()[0]}`")
        if match["opcode"]:
            parser.line += text.count("\n", counted, match.start("opcode"))
            counted = match.start("opcode")
            if not has_source:
                parser.positions, parser.handwritten = ((0, parser.line),), True
        parser.take(match)
        position = match.end()
    if parser.function:
        raise Unsupported(f"a function that never ends, {parser.function.name}")
    return parser.module


def plain_name(symbol: str) -> str:
    """A variable's name in the source: `tile` for `_ZZ4gemmE4tile`."""
    if symbol.startswith("_Z"):
        bare = re.sub(r"(_\d|\$\d+)$", "", symbol)
        for candidate in (bare, symbol, symbol.removesuffix("E")):
            for match in re.finditer(r"(?=(\d+)([A-Za-z_]\w*)$)", candidate):
                if int(match[1]) == len(match[2]):
                    return match[2]
    return symbol
