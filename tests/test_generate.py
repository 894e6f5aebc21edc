"""kernelsteps generate, on a toy model."""

import pytest

import kernelsteps as ks
from kernelsteps.cli import main
from kernelsteps.cli.terminal import shown
from kernelsteps.model import toy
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
        (["", "--raw"], "no tokens"),
        (["~" * 3000], "context holds 2,048"),
    ],
)
def test_a_mistake_gets_one_message_and_nothing_is_loaded(generate, arguments, text):
    status, out, err = generate(*arguments)
    assert (status, out) == (2, "")
    assert text in err.splitlines()[-1]
    assert "Loading" not in err


def test_a_models_text_cannot_steer_the_terminal():
    assert shown("a\x1b[2J\r\x9b\tb\n") == "a\ufffd[2J\ufffd\ufffd\tb\n"
