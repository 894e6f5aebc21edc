"""Loading, validating and saving."""

import json
import pickle
import subprocess
import sys

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.definitions import jsonfile, shipped
from kernelsteps.runtime import sources
from tests.definitions.examples import content, course

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda parts: (
        st.lists(parts, max_size=3) | st.dictionaries(st.text(max_size=5), parts, max_size=3)
    ),
    max_leaves=6,
)


def faults_of(path):
    with pytest.raises(ks.DefinitionError) as caught:
        ks.Definition.load(path)
    assert all(line.startswith(f"{path}: ") for line in str(caught.value).splitlines())
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    return dict(caught.value.faults)


@pytest.fixture
def file(tmp_path):
    def write(value):
        text = value if isinstance(value, str | bytes) else json.dumps(value)
        (tmp_path / "d.json").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "d.json"

    return write


def test_all_of_a_files_faults_come_at_once(file):
    signature = "A:float33[M,K/32] B:q4_0[N,Kk] c:q8_0 -> A:float32[M,K%]"
    broken = content("gemm", signature, "M N K=48 Z", "def other(): pass", tags="fast")
    broken |= {"constraints": ["M > 5", "M < 3", "Q > 1"], "compensation_formula": {}}
    broken |= {"quantization_spec": {"q4_0": {"bytes_per_block": 20}}}
    broken["axes"]["Z"] = {"type": "const"}
    found = faults_of(file(json.dumps(broken).replace('"name"', '"name": 1, "x": NaN, "name"')))
    expected = {
        "name": "given more than once: keep one",
        "x": "give a finite one",
        "tags": "must be a list",
        "axes.Z": "has no value: add one",
        "inputs.A.dtype": "Perhaps float32?",
        "inputs.A.shape[1]": 'with K = 48, "K/32" comes to 1.5',
        "inputs.B.shape[1]": "Kk is no axis: declare it",
        "inputs.c.shape": "counts blocks",
        "outputs.A": "is also an input",
        "outputs.A.shape[1]": "is no expression",
        "constraints[1]": 'make "M < 3" true, beside "M > 5"',
        "constraints[2]": "Q is no axis",
        "compensation_formula.formula": "is missing",
        "quantization_spec.q4_0.bytes_per_block": "is 20, but q4_0 has 18",
        "reference": "no function `run`",
    }
    assert found.keys() == expected.keys()
    assert [place for place, words in expected.items() if words not in found[place]] == []


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ('{\n "name": "a"\n "axes": {}}', "line 3, column 2", "is not JSON"),
        ("", "line 1, column 1", "is not JSON"),
        ("[1]", "", "one JSON object"),
        (b'{\n"name": "caf\xe9"}', "line 2", "save the file as UTF-8"),
        ("[" * 100_000, "", "over 100 levels"),
        ('{"a":' * 101 + "1" + "}" * 101, "", "over 100 levels"),
        ("1" * 5000, "", "thousands of digits"),
        (" " * (jsonfile.MOST_BYTES + 1), "", "over 16 MB"),
        ('{"kernelsteps_format": 2}', "kernelsteps_format", "upgrade"),
    ],
    ids=range(9),
)
def test_what_is_refused_at_once(file, text, place, words):
    ((found, message),) = faults_of(file(text)).items()
    assert (found, words in message) == (place, True)


@pytest.mark.parametrize(
    ("reference", "place"),
    [("def run(x):\n  return (", "reference, line 3"), ("def run(a, b): 0", "reference")],
)
def test_a_reference_is_read_for_faults(file, reference, place):
    broken = content("silu", "x:float32[M] -> y:float32[M]", "M", reference)
    assert list(faults_of(file(broken))) == [place]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_and_any_line_end(file, encoding):
    given = course("gemm_q4_0_q8_1") | {"description": "d × (x − 8), 量化 🙂"}  # noqa: RUF001
    text = json.dumps(given, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert ks.Definition.load(file(text.encode(encoding))).to_dict() == given


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[step], (*path, step))


@pytest.mark.thorough
@settings(max_examples=400)
@given(st.sampled_from(list(places(course("gemm_q4_0_q8_1")))[1:]), st.booleans(), JSON)
def test_any_damage_is_a_fault_or_else_is_kept(path, beside, value):
    owner = changed = course("gemm_q4_0_q8_1")
    for step in path[:-1]:
        owner = owner[step]
    owner["unheard of" if beside and isinstance(owner, dict) else path[-1]] = value
    try:
        definition = ks.Definition.from_dict(changed)
    except ks.DefinitionError as error:
        assert error.faults
    else:
        assert jsonfile.parse(jsonfile.encoded(definition.to_dict()).decode()) == changed
        jsonschema.validate(changed, ks.Definition.json_schema(), jsonschema.Draft202012Validator)


@pytest.mark.thorough
@settings(max_examples=200)
@given(st.binary(max_size=20) | JSON.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_are_a_fault(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "bytes.json").write_bytes(data)
    assert faults_of(path)


def test_saving_keeps_unknown_keys_and_the_tensors_order(file, tmp_path):
    given = content(
        "gemm", "z:float32[M] a:block_q4_0[M] -> y:int8[M]", "M", variant={"x": "\ud800"}
    )
    given["inputs"]["z"]["note"] = given["axes"]["M"]["copy"] = [1.5, None]
    ks.Definition.load(file(given)).save(tmp_path / "saved.json")
    saved = json.loads((tmp_path / "saved.json").read_bytes())
    assert (saved, list(saved["inputs"])) == (given, ["z", "a"])


def test_a_definition_that_was_broken_later_is_not_saved(file):
    definition = ks.Definition.load(path := file(course("silu_fp16")))
    del definition.axes["rows"]
    with pytest.raises(ks.DefinitionError, match="rows is no axis"):
        definition.save(path)
    assert ks.Definition.load(path).to_dict() == course("silu_fp16")


def test_warnings():
    given = content("silu", "x:float32[M] -> y:float32[M]", "M", constraints=["x.max() < 1"])
    unchecked, missing = ks.Definition.from_dict(given).warnings
    assert (unchecked.place, "unchecked" in unchecked.message) == ("constraints[0]", True)
    assert (missing.place, "built-in" in missing.message) == ("reference", True)


def test_loading_runs_no_reference_and_needs_no_torch(file, tmp_path):
    given = course("silu_fp16")
    given["reference"] += f"open({str(tmp_path / 'ran')!r}, 'w')"
    program = "import sys, kernelsteps as ks; ks.Definition.load(sys.argv[1]).warnings\n"
    program += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, file(given)], check=True)
    assert not (tmp_path / "ran").exists()


def test_the_published_schema_is_the_models():
    schema = json.loads((sources.BUNDLED / "docs/definition.schema.json").read_bytes())
    assert schema == ks.Definition.json_schema()
    for path in shipped.paths():
        jsonschema.validate(json.loads(path.read_bytes()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content("silu", "x:float[M] -> y:float32[M]", "M"), schema)
