"""Small definitions to start from."""

import json
import textwrap

import kernelsteps as ks
from kernelsteps.definitions import shipped


def course(name):
    return json.loads(shipped.named(name).read_bytes())


def tensors(text):
    """From "x:float32[M,K/32] eps:float32"."""
    found = {}
    for word in text.split():
        name, _, kind = word.partition(":")
        dtype, bracket, shape = kind.partition("[")
        found[name] = {"shape": shape[:-1].split(",") if bracket else None, "dtype": dtype}
    return found


def content(op_type, signature, axes, reference=None, **more):
    """`axes` is such as "M K=64"."""
    inputs, outputs = map(tensors, signature.split("->"))
    pairs = (word.partition("=")[::2] for word in axes.split())
    declared = {n: {"type": "const", "value": int(v)} if v else {"type": "var"} for n, v in pairs}
    found = {"name": "mine", "op_type": op_type, "axes": declared}
    found |= {"inputs": inputs, "outputs": outputs, **more}
    if reference:
        found["reference"] = f"import torch\n{textwrap.dedent(reference)}"
    return found


def define(*arguments, **more):
    return ks.Definition.from_dict(content(*arguments, **more))


def outcome(definition, **options):
    (found,) = ks.verify(definition, **options)
    return found
