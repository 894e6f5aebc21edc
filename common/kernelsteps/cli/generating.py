"""The command that runs a language model."""

import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from kernelsteps.cli.terminal import BadInput, complain, shown
from kernelsteps.runtime import backends, sources
from kernelsteps.runtime.errors import ModelError, TooSlowError


def generate(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask the model.")],
    model: Annotated[
        str | None,
        typer.Option(
            help="A Hugging Face name, a folder of safetensors, or a GGUF file.",
            show_default="HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="float16, q4_0 or nf4.", show_default="as they are stored")
    ] = None,
    activations: Annotated[
        str | None, typer.Option(help="q8_1 makes the products with Q4_0 weights W4A8.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Go on from the prompt, without the chat template.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(help="Stop after so many tokens.")] = 256,
    temperature: Annotated[float, typer.Option(help="At 0 it takes the likeliest token.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes a draw repeatable.")] = None,
) -> None:
    """Stream a language model's answer, computed by nothing but the course's kernels."""
    sources.use_nearest(Path.cwd())

    from kernelsteps.model import arguments, llama, locate
    from kernelsteps.model.text.answer import ContextFullWarning

    try:
        format = arguments.checked_formats(weights, activations, _as_option)
        arguments.checked_sampling("generate", max_tokens, temperature, seed, _as_option)
    except ValueError as error:
        raise BadInput(str(error)) from None

    try:
        checkpoint = locate.open_model(locate.DEFAULT if model is None else model, progress=True)
        tokenizer = arguments.tokenizer_of(checkpoint.name, checkpoint.tokenizer)
        tokens = arguments.checked_prompt(tokenizer, prompt, raw, checkpoint.config)
        complain(_where())
        loaded = llama.Llama._of(checkpoint, format, activations, progress=True)
        complain(f"{loaded}\n")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"{message}.\n")
            warnings.simplefilter("ignore", ContextFullWarning)  # the summary says it
            made = loaded.stream(tokens, max_tokens=max_tokens, temperature=temperature, seed=seed)
            times = [time.perf_counter()]
            _print(tokenizer.stream(tokens, _clocked(made, times)))
    except ModelError as error:
        raise BadInput(str(error)) from None
    except TooSlowError:
        raise BadInput(
            "this model would take the simulator too long: choose a smaller one, or allow more "
            "seconds for a launch with KERNELSTEPS_MAX_SECONDS"
        ) from None
    summary = _summary(times, len(tokens))
    if made.stop_reason == "max_tokens":
        summary += " Stopped by --max-tokens."
    elif made.stop_reason == "context":
        summary += f" The answer was cut short: {checkpoint.config.limit_in_words} tokens."
    complain(f"\n{summary}")


def _as_option(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def _where() -> str:
    if backends.backend() == "gpu":
        return f"Running on {backends.card().name}."
    return (
        "Running in the simulator, without a GPU. The kernels are the same, but each token takes "
        "seconds. Ctrl-C stops it."
    )


def _clocked(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _print(pieces: Iterable[str]) -> None:
    """Only the answer goes to the standard output. A file or a pipe gets it unchanged."""
    try:
        for piece in pieces:
            print(shown(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print(flush=True)


def _summary(times: list[float], prompt: int) -> str:
    """`times` are the start, and each token's arrival."""
    count = len(times) - 1
    text = f"Read {prompt:,} token{'s' * (prompt != 1)} and wrote {count:,}"
    if count > 1:
        each = (times[-1] - times[1]) / (count - 1)
        pace = f"{each:.1f} s a token" if each >= 1 else f"{1 / each:,.0f} tokens a second"
        text += f": the first after {times[1] - times[0]:.1f} s, and then {pace}"
    return f"{text}."
