"""kernelsteps generate, on a toy model."""

import pytest

import kernelsteps as ks
from kernelsteps.cli import main
from kernelsteps.model import toy
from kernelsteps.model.tokenizer import Tokenizer
from tests.support import simulated


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def generate(folder, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(
            "sys.argv", ["kernelsteps", "generate", "--model", str(folder), *arguments]
        )
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "loading", "options"),
    [
        ("", {}, {}),
        ("--raw --temperature 2 --seed 3", {}, {"raw": True, "temperature": 2, "seed": 3}),
        ("--weights q4_0 --activations q8_1", {"weights": "q4_0", "activations": "q8_1"}, {}),
    ],
)
def test_the_answer_alone_is_on_the_standard_output(generate, folder, flags, loading, options):
    status, out, err = generate("Why [b]blue[/b]?", "--max-tokens", "4", *flags.split())
    pieces = ks.Llama.load(folder, **loading).generate("Why [b]blue[/b]?", max_tokens=4, **options)
    assert (status, out) == (0, "".join(pieces) + "\n")
    assert ("simulator" in err) == simulated()
    assert "Loading the layers" in err
    assert "wrote 4" in err
    assert "Stopped by --max-tokens" in err


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["a", "--max-tokens", "0"], "--max-tokens is 0"),
        (["a", "--temperature", "-1"], "--temperature is -1"),
        (["a", "--seed", "-1"], "--seed is -1"),
        (["a", "--weights", "q3"], "--weights is 'q3'"),
        (["a", "--activations", "q3"], "--activations is 'q3'"),
        (["a", "--activations", "q8_1"], "need weights in q4_0"),
        (["a", "--model", "./nowhere.gguf"], "nowhere.gguf"),
        ([""], "the prompt is empty"),
        (["", "--raw"], "no tokens"),
        (["~" * 3000], "context holds 2,048"),
    ],
)
def test_a_mistake_gets_one_message_and_nothing_is_loaded(generate, arguments, text):
    status, out, err = generate(*arguments)
    assert (status, out) == (2, "")
    assert text in err.splitlines()[-1]
    assert "Loading" not in err


@pytest.mark.parametrize(
    ("terminal", "expected"),
    [(True, "a\ufffd[2J\ufffd\ufffd\tb\n"), (False, "a\x1b[2J\r\x9b\tb\n")],
)
def test_a_models_text_cannot_steer_the_terminal(generate, monkeypatch, terminal, expected):
    monkeypatch.setattr(Tokenizer, "stream", lambda *_: iter(["a\x1b[2J", "\r\x9b\tb"]))
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    assert generate("a")[:2] == (0, expected)


@pytest.mark.parametrize("closed", ["stdout", "stderr"])
def test_a_closed_stream_is_no_error(generate, monkeypatch, closed):
    with monkeypatch.context() as patch:
        patch.setattr(f"sys.{closed}", None)
        status, out, _ = generate("a", "--raw", "--max-tokens", "1")
    assert status == 0
    assert "Running" not in out
