"""Studies: the races of the other operators and of a whole model, which lie beside the ladders."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from kernelsteps.bench import stored
from kernelsteps.bench.report import format_report, model_report
from kernelsteps.bench.report.picture import Picture
from kernelsteps.bench.report.tables import Table
from kernelsteps.bench.run import MAIN_LAYERS, OTHER_LAYERS, recorded
from kernelsteps.bench.suites import (
    attention_backward,
    attention_studies,
    bitsandbytes_family,
    ggml_formats,
    host,
    model_files,
    model_parts,
    operators,
    optimizers,
    small_backward,
    whole_model,
)
from kernelsteps.bench.suites.attention_jobs import DECODING
from kernelsteps.measure import runner
from kernelsteps.measure.case import BenchmarkCase
from kernelsteps.measure.results import Results
from kernelsteps.measure.room import NoRoomError as NoRoomError
from kernelsteps.measure.room import needs_room
from kernelsteps.measure.trials import seeded
from kernelsteps.model import shapes
from kernelsteps.runtime import backends
from kernelsteps.runtime.errors import ModelError
from kernelsteps.tune import gemm as tuning

Job = Callable[[], BenchmarkCase]


@dataclass(frozen=True)
class Study:
    """Races against one kind of peer."""

    title: str
    jobs: Sequence[Job]
    # How it is shown, unless that is as multiples of the peer's speed.
    table: Callable[[Results], Table] | None = None
    plot: Callable[[Results], Picture] | None = None
    oldest_sm: int | None = None  # unless every card runs it


def _job(make: Callable[..., BenchmarkCase], *args: object, **options: object) -> Job:
    return lambda: make(seeded(), *args, **options)


_product = functools.partial(_job, operators.product)
_SQUARES = [(size, size, size) for size in (1024, 1536, 2048, 3072, 4096, 8192)]
# Channels, the image's side, and the stride.
_RESNET = (
    *((64 << level, 56 >> level, 1) for level in range(4)),
    *((128 << level, 56 >> level, 2) for level in range(3)),
)
_PARAMETER_TYPES = torch.float32, torch.bfloat16

STUDIES = {
    "fp8": Study("fp8 products", [_product(shape, torch.float8_e4m3fn) for shape in _SQUARES]),
    "epilogues": Study(
        "Fused epilogues",
        [_job(operators.epilogues, shape) for shape in ((4096, 4096, 4096), (4096, 4096, 512))],
    ),
    "gemv": Study(
        "One vector",
        [
            _product((1, n, k), dtype, layout, kernels=kernels)
            for dtype, layout, kernels in (
                (torch.float32, "NN", ["gemm_coalesced"]),
                (torch.float32, "NT", []),
                (torch.float16, "NN", []),
                (torch.float16, "NT", []),
            )
            for n, k in MAIN_LAYERS
        ],
    ),
    "few_rows": Study(
        "2 to 64 rows", [_product((m, n, k)) for n, k in MAIN_LAYERS for m in (2, 8, 16, 32, 64)]
    ),
    "split_k": Study(
        "A small result and a long K",
        [
            _product(shape, splits=(1, 4, 16, 64, 256))
            for shape in ((128, 128, 65536), (64, 64, 262144), (512, 512, 16384))
        ],
    ),
    "waves": Study(
        "Ragged waves",
        [
            _product((m, n, 8192), kernels=("gemm_cluster", "gemm_stream_k"))
            for m, n in ((1024, 4096), (1024, 4352), (1280, 7424), (256, 4096), (139, 9280))
        ],
    ),
    "grouped": Study(
        "Grouped products",
        [
            _job(operators.grouped, 64, (16, 512), 2048, 2048),
            _job(operators.grouped, 128, (1, 32), 768, 2048),
        ],
    ),
    "conv2d": Study(
        "ResNet-50's 3×3 layers on 32 images",
        [_job(operators.convolution, 32, *layer, last=False) for layer in _RESNET],
    ),
    "channels_last": Study(
        "ResNet-50's 3×3 layers on 32 images, with the channels last",
        [_job(operators.convolution, 32, *layer, last=True) for layer in _RESNET],
    ),
    "tuning": Study(
        "Tuned products",
        [
            _job(tuning.case, shape)
            for shape in ((4096, 4096, 4096), (1024, 1024, 8192), (200, 3000, 5000))
        ],
    ),
    "nf4": Study(
        "NF4 weights",
        [
            _job(bitsandbytes_family.nf4_layer, (m, n, k))
            for n, k in (*MAIN_LAYERS, *OTHER_LAYERS)
            for m in (1, 8, 16)
        ],
    ),
    "blockwise": Study(
        "Blockwise conversions",
        [
            _job(bitsandbytes_family.conversion, *pair, MAIN_LAYERS[1], back)
            for back in (False, True)
            for pair in (
                ("nf4", torch.float16),
                ("nf4", torch.float32),
                ("fp4", torch.bfloat16),
                ("dynamic8", torch.float16),
                ("dynamic8", torch.float32),
            )
        ],
    ),
    "llm_int8": Study(
        "LLM.int8 with 8 columns of outliers",
        [
            _job(bitsandbytes_family.int8_layer, (m, n, k))
            for n, k in MAIN_LAYERS[1:]
            for m in (16, 256, 2048)
        ],
    ),
    **{
        f"adam{bits}": Study(
            f"A step of Adam with {bits}-bit state",
            [_job(optimizers.case, bits, dtype) for dtype in _PARAMETER_TYPES],
        )
        for bits in (8, 32)
    },
    "small_backward": Study(
        "The small operators' backward passes",
        [
            _job(small_backward.case, operator, dtype)
            for dtype in _PARAMETER_TYPES
            for operator in small_backward.OPERATORS
        ],
    ),
    "ggml_formats": Study(
        "ggml's formats",
        [
            _job(ggml_formats.case, *one)
            for one in itertools.product(ggml_formats.FORMATS, ggml_formats.TOKENS)
        ],
        format_report.table,
        format_report.plot,
    ),
    "attention_shapes": Study(
        "Attention in bfloat16 on drawn shapes",
        [_job(attention_studies.drawn_case, problem) for problem in attention_studies.drawn(36)],
        oldest_sm=80,
    ),
    "attention_options": Study(
        "Causal attention in bfloat16 with a window or a soft cap",
        [
            _job(
                attention_studies.options_case, (1, heads, heads // 2, 16384, 16384, dim), *options
            )
            for heads, dim in ((32, 64), (16, 128), (8, 256))
            for options in ((1024, None), (None, 50), (1024, 50))
        ],
        oldest_sm=80,
    ),
    "attention_paged": Study(
        "Attention in bfloat16 on a paged cache",
        [
            _job(attention_studies.paged_case, shape)
            for shape in (*DECODING, (16, 64, 8, 1, 4096, 64), (4, 32, 8, 512, 8192, 128))
        ],
        oldest_sm=80,
    ),
    "backward_rungs": Study(
        "Attention's backward pass alone, in float16",
        [
            _job(attention_backward.case, (batch, heads, heads, length, length, dim), layout)
            for batch, heads, length, dim, layout in (
                (4, 32, 4096, 64, "full"),
                (4, 32, 4096, 64, "causal"),
                (4, 16, 4096, 128, "full"),
                (4, 16, 4096, 128, "causal"),
                (1, 2, 8192, 128, "full"),
                (4, 8, 4096, 256, "causal"),
            )
        ],
        oldest_sm=75,
    ),
    "host": Study("The host's time for a warm call", [_job(host.product, 256)]),
    "host_operators": Study(
        "The host's time for a warm call of another operator",
        [_job(host.operator, name) for name in ("flash_attention", "rmsnorm", "softmax", "silu")],
    ),
    "llama_files": Study(
        "Models in llama.cpp's files",
        [
            *(
                _job(model_files.file_case, shapes.LARGE, file)
                for file in ("Q4_0", "Q4_K_M", "Q8_0")
            ),
            *(_job(model_files.file_case, shapes.SMALL, file) for file in ("Q4_0", "Q4_K_M")),
        ],
        model_report.files,
        model_report.files_plot,
    ),
    "llama": Study(
        "A whole model",
        [_job(whole_model.formats_case, new) for new in (1, 2048)],
        model_report.speeds,
        model_report.speeds_plot,
    ),
    "llama_parts": Study(
        "A token's time", [_job(model_parts.case)], model_report.parts, model_report.parts_plot
    ),
    "llama_fusions": Study(
        "Each fusion in turn",
        [_job(model_files.fusions_case)],
        model_report.speeds,
        model_report.speeds_plot,
        oldest_sm=80,
    ),
    "llama_stages": Study(
        "A whole model on each stage's kernels",
        [_job(whole_model.stages_case, new) for new in (1, 512)],
        model_report.speeds,
        model_report.speeds_plot,
    ),
}


def named(caller: str, name: object) -> Study:
    """Raises ValueError for a name that none has."""
    if not isinstance(name, str) or name not in STUDIES:
        raise ValueError(f"{caller}: there is no study {name!r}: choose from {', '.join(STUDIES)}")
    return STUDIES[name]


def measure(name: str, track: Callable[[Sequence[Job]], Iterable[Job]] = iter) -> Results:
    """Run a study on the GPU. The simulator has no times, so there this is the stored one."""
    if backends.backend() == "sim":
        return stored.study(name)
    if (oldest := STUDIES[name].oldest_sm) and backends.card().sm < oldest:
        raise NoRoomError(f"the study {name} needs a card of SM{oldest} or later")
    race = needs_room(lambda job: runner.race(job(), name))
    try:
        return recorded(tuple(map(race, track(STUDIES[name].jobs))))
    except (NoRoomError, ModelError):  # only its size can fail our model
        raise NoRoomError(
            f"the card has too little free memory for the study {name}. If other notebooks or "
            "programs are using it, close them"
        ) from None
