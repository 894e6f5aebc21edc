"""`kernelsteps verify` and `export`, and what the real flashinfer-bench makes of their files."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from kernelsteps import cli
from kernelsteps.definitions import shipped
from kernelsteps.definitions.case import DefinitionCase
from kernelsteps.definitions.definition import Definition
from tests.definitions.examples import content, course
from tests.definitions.test_verifying import STRUCTS
from tests.support import simulated


def command(*arguments):
    done = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    return done.exit_code, done.stdout, done.stderr


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(shipped.named("silu_fp16"), tmp_path)
    return tmp_path


@pytest.fixture
def bench():
    return pytest.importorskip("flashinfer_bench", reason="`make test` installs flashinfer-bench")


def test_one_bad_file_stops_no_other(folder):
    (folder / "a.json").write_text("{")
    raising = course("silu_fp16") | {"reference": "print('hello')\ndef run(x): raise KeyError(1)"}
    (folder / "b.json").write_text(json.dumps(raising))
    status, out, errors = command("verify", ".", "absent.json", "--axis", "rows=2", "--json")
    found = json.loads(out)
    assert (status, "hello" in errors) == (2, True)
    assert [(one["file"], one["status"], one["axes"]["rows"]) for one in found["results"]] == [
        ("silu_fp16.json", "passed", 2)
    ]
    assert [(one["file"], one["place"]) for one in found["faults"]] == [
        ("a.json", "line 1, column 2"),
        ("absent.json", ""),
        ("b.json", "reference, line 2"),
    ]
    status, out, errors = command("verify", ".", "--validate-only")
    assert (status, out.count("is valid"), "hello" in errors) == (2, 2, False)
    assert errors.startswith("error: a.json: line 1, column 2: is not JSON")


def test_a_solution_in_a_file(folder):
    (folder / "parts.py").write_text("import torch\ngate = torch.sigmoid")
    source = "from parts import gate\ndef run(x): return x * gate(x)\ndef bad(x): return x / 0"
    (folder / "mine.py").write_text(source)
    status, out, _ = command("verify", ".", "--solution", "mine.py::run")
    assert (status, "mine.py::run  passed" in out) == (0, True)
    status, out, _ = command("verify", ".", "--solution", "mine.py::bad", "--json")
    assert (status, json.loads(out)["results"][0]["absolute_error"]) == (1, "Infinity")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--axis", "rows"], "as M=64"),
        (["--axis", "row=3"], "Perhaps rows?"),
        (["--kernel", "fast"], "kernel is 'fast'"),
        (["--solution", "absent.py::run"], "cannot be read"),
        (["--solution", "silu_fp16.json::run"], "has no function run"),
        (["--solution", "mine.py:run"], "as file.py::run"),
        (["--traces", "silu_fp16.json"], "must be a .jsonl file"),
        (["--kernel", "all", "--solution", "x.py"], "leave one out"),
    ],
)
def test_bad_options(folder, options, words):
    with pytest.raises(cli.BadInput, match=words.replace("?", r"\?")):
        command("verify", ".", *options)


def test_a_name_stays_text_and_stays_in_its_folder(folder):
    name = "../../[bold]x\x1b[2J"
    (folder / "silu_fp16.json").write_text(json.dumps(course("silu_fp16") | {"name": name}))
    assert r"../../[bold]x\x1b[2J" in command("verify", ".")[1]
    assert command("export", "silu_fp16.json", "--out", "a/b/c")[0] == 0
    assert [path.parent for path in folder.glob("a/**/*.json")] == [
        folder / "a/b/c/definitions/silu"
    ]


def test_an_export_overwrites_nothing_and_goes_on(folder):
    command("export", "silu_fp16.json", "--out", "set")
    before = (path := folder / "set/workloads/silu/silu_fp16.jsonl").read_bytes()
    files = "silu_fp16.json", shipped.named("gelu_fp16")
    status, out, errors = command("export", *files, "--out", "set", "--axis", "rows=2")
    assert (status, "exists and differs" in errors, "gelu_fp16.json" in out) == (2, True, True)
    assert path.read_bytes() == before


def test_nothing_checked_is_no_success(folder):
    (folder / "silu_fp16.json").write_text(json.dumps(course("silu_fp16") | {"op_type": "moe"}))
    status, out, _ = command("verify", ".")
    assert (status, "there is no operator for moe" in out) == (1, True)
    assert "runs each definition" in " ".join(command("verify", "--help")[1].split())


def test_workloads_bring_sizes_scalars_and_tensors(folder):
    reference = "def run(x, w, eps):\n  assert (eps, w.tolist()) == (0.5, [2, 3])\n"
    reference += "  return x * (x.square().mean(1, True) + eps) ** -0.5 * w"
    signature = "x:float32[T,C] w:float32[C] eps:float32 -> y:float32[T,C]"
    for part in ("definitions", "workloads", "solutions"):
        (folder / part).mkdir()
    (folder / "solutions/other.json").write_text("{}")
    (folder / "definitions/mine.json").write_text(
        json.dumps(content("rmsnorm", signature, "T C", reference))
    )
    safetensors.torch.save_file({"w": torch.tensor([2.0, 3.0])}, folder / "w.safetensors")

    def line(name="mine", path="./w.safetensors", **axes):
        stored = {"type": "safetensors", "path": path, "tensor_key": "w"}
        inputs = {"w": stored, "eps": {"type": "scalar", "value": 0.5}}
        return json.dumps(
            {"definition": name, "workload": {"uuid": "1", "axes": axes, "inputs": inputs}}
        )

    lines = [line(T=5, C=2), "", "{", line(T=-1), line("yours"), line(C=3), line(path="x", C=2)]
    (folder / "workloads/mine.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    for given in (".", "workloads/mine.jsonl"):
        status, out, _ = command("verify", given, "--json")
        found = json.loads(out)
        assert [(one["axes"], one["status"]) for one in found["results"]] == [
            ({"T": 5, "C": 2}, "passed")
        ]
        assert [one["place"] for one in found["faults"]] == [
            "line 3, column 3",
            "line 4, workload.axes.T",
            "line 5",
            "line 6, workload.inputs.w",
            "line 7, workload.inputs.w",
        ]
        assert status == 2


def workload(name, axes, inputs=None):
    fields = {"uuid": "1", "axes": axes, "inputs": inputs or {}}
    return json.dumps({"definition": name, "workload": fields})


def test_validating_holds_workloads_against_their_definition(folder):
    signature = "x:float32[M,K] -> y:float32[M,K]"
    mine = content("silu", signature, "M K=8", constraints=["M % 2 == 0"])
    (folder / "mine.json").write_text(json.dumps(mine))
    inputs = {"x": {"type": "scalar", "value": 1}, "w": {"type": "random"}}
    lines = [workload("mine", {"M": 4}), workload("mine", {"M": 3})]
    lines += [workload("mine", {"m": 4, "K": 9}, inputs), "{"]
    (folder / "mine.jsonl").write_text("\n".join(lines))
    status, out, _ = command("verify", "mine.jsonl", "--validate-only", "--json")
    expected = [
        ("line 2, workload.axes", '"M % 2 == 0" is false'),
        ("line 3, workload.axes", "has no m"),
        ("line 3, workload.axes", "is const at 8"),
        ("line 3, workload.inputs.x", "give it no scalar"),
        ("line 3, workload.inputs.w", "is no input"),
        ("line 4, column 2", "A workload is one line"),
    ]
    for fault, (place, words) in zip(json.loads(out)["faults"], expected, strict=True):
        assert (fault["file"], fault["place"]) == ("mine.jsonl", place)
        assert words in fault["message"]
    assert status == 2


def test_a_trace_has_the_sizes_that_ran(folder):
    (folder / "w.jsonl").write_text(workload("silu_fp16", {"rows": 3, "cols": 5}))
    for options in ([], ["--axis", "rows=9"]):
        assert command("verify", "w.jsonl", "--traces", "t.jsonl", *options)[0] == 0
    lines = (folder / "t.jsonl").read_text().splitlines()
    same, other = (json.loads(line)["workload"] for line in lines)
    assert (same["uuid"], same["axes"]) == ("1", {"rows": 3, "cols": 5})
    assert (other["uuid"] != "1", other["axes"]) == (True, {"rows": 9, "cols": 5})


def test_traces_in_another_encoding_are_left_readable(folder):
    (traces := folder / "t.jsonl").write_text("{}\n", "utf-16")
    with pytest.raises(cli.BadInput, match="is UTF-16: save it as UTF-8"):
        command("verify", "silu_fp16.json", "--traces", traces)
    assert traces.read_text("utf-16") == "{}\n"


@pytest.mark.thorough
def test_flashinfer_bench_loads_and_runs_our_export_and_we_read_it_back(folder, bench):
    structs = content("dequantize", "x:block_q8_0[M,K/32] -> y:float32[M,K]", "M K=64", STRUCTS)
    borrowing = course("gemm_q4_0_q8_1") | {"name": "borrowing", "reference": None}
    for one in (structs, borrowing):
        (folder / f"{one['name']}.json").write_text(json.dumps(one))
    files = [*shipped.paths(), folder / "mine.json", folder / "borrowing.json"]
    assert command("export", *files, "--out", "set")[0] == 0
    assert command("verify", "set", "--traces", "set/traces/all/all.jsonl")[0] == 0

    from flashinfer_bench.bench.utils import gen_inputs, load_safetensors

    dataset = bench.TraceSet.from_path(str(folder / "set"))
    assert len(dataset.definitions) == len(dataset.traces) == len(files)
    for name, definition in dataset.definitions.items():
        ((line,), (trace,)) = dataset.workloads[name], dataset.traces[name]
        assert (trace.is_successful(), trace.workload) == (True, line.workload)
        assert (trace.evaluation.performance.latency_ms == 0) == simulated()
        stored = load_safetensors(definition, line.workload, folder / "set")
        exec(definition.reference, names := {})
        result = names["run"](*gen_inputs(definition, line.workload, "cpu", stored))
        assert [list(result.shape)] == definition.get_output_shapes(line.workload.axes)
        assert [result.dtype] == definition.torch_output_dtypes
        assert DefinitionCase(Definition.from_dict(definition.model_dump(mode="json")), {}).match


def test_flashinfer_bench_accepts_each_kind_of_failure(folder, bench):
    causes = {"x * 0 / 0": "INCORRECT_NUMERICAL", "x.T": "INCORRECT_SHAPE", "y": "RUNTIME_ERROR"}
    (folder / "traces.jsonl").write_text("kept")
    for result in causes:
        (folder / "mine.py").write_text(f"def run(x): return {result}")
        options = "--solution", "mine.py", "--traces", "traces.jsonl"
        assert command("verify", "silu_fp16.json", *options)[0] == 1
    first, *lines = (folder / "traces.jsonl").read_text().splitlines()
    statuses = [bench.Trace.model_validate_json(line).evaluation.status.value for line in lines]
    assert (first, statuses) == ("kept", list(causes.values()))
