"""The file of remembered choices."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps import GemmConfig
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import tuned
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import BFLOAT16
from tests.support import (
    A100,
    H100,
    assert_equal,
    card,
    exact,
    imagined_product,
    kernel_names,
    small_integers,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAMPLE = Path(__file__).with_name("tuning_format_1.json").read_text()
PRODUCT = imagined_product(64, 4096, 4096)
CHOICE = GemmConfig((64, 128, 64), (64, 128, 64), 4, True, True, True, 8, 1, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_format_1_is_read_however_an_editor_saved_it(tuning_file, encoding, newline):
    tuning_file.write_text(SAMPLE, encoding, newline=newline)
    assert tuned.recall(H100, PRODUCT) == CHOICE


def test_format_1_is_what_is_written(tuning_file):
    tuned.remember(H100, PRODUCT, CHOICE)
    assert tuning_file.read_text() == SAMPLE
    assert list(tuning_file.parent.iterdir()) == [tuning_file]


def test_a_choice_is_for_one_card_shape_type_and_layout(tuning_file):
    tuning_file.write_text(SAMPLE)
    others = imagined_product(65, 4096, 4096), imagined_product(64, 4096, 4096, BFLOAT16)
    by_columns = type(PRODUCT)(PRODUCT.a, PRODUCT.b.transposed(), PRODUCT.c)
    assert [tuned.recall(H100, other) for other in (*others, by_columns)] == [None] * 3
    assert tuned.recall(A100, PRODUCT) is None


def test_writers_at_once_keep_each_others_choices(tuning_file):
    tuning_file.write_text(SAMPLE)
    problems = [(one, imagined_product(m, 8, 8)) for one in (A100, H100) for m in range(2, 10)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda problem: tuned.remember(*problem, CHOICE), problems))
    assert {tuned.recall(*problem) for problem in [*problems, (H100, PRODUCT)]} == {CHOICE}


def test_a_write_that_fails_half_way_leaves_the_old_file(tuning_file, monkeypatch):
    def half(path, content):
        path.write_text(content[:50].decode())
        raise OSError("No space left on device")

    tuning_file.write_text(SAMPLE)
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.warns(UserWarning, match="is not remembered .* No space"):
        tuned.remember(A100, PRODUCT, CHOICE)
    assert tuning_file.read_text() == SAMPLE
    assert list(tuning_file.parent.iterdir()) == [tuning_file]


UNUSABLE = {
    "cut short": (SAMPLE[:200].encode(), "line"),
    "binary": (bytes(range(255, 0, -1)), "decode"),
    "nested too deeply": (b"[" * 100_000, "recursion"),
    "foreign": (b'{"format": 1, "gemm": {}}', "not a file of tuning choices"),
    "a list": (b"[1, 2]", "not a file of tuning choices"),
    "newer": (SAMPLE.replace('"format": 1', '"format": 2').encode(), "format 2, and this version"),
    "no choices": (json.dumps({"kind": tuned.KIND, "format": 1}).encode(), "damaged"),
    "unknown field": (SAMPLE.replace("stages", "depth").encode(), "damaged .*depth"),
    "bad value": (SAMPLE.replace('"stages": 4', '"stages": -4').encode(), "stages is -4"),
}


@pytest.mark.parametrize(("content", "reason"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_file_is_ignored_with_one_note_and_kept(tuning_file, content, reason):
    tuning_file.write_bytes(content)
    with pytest.warns(UserWarning, match=f"tuning.json is ignored.*{reason}"):
        assert gemm_dispatch.choose("gemm", PRODUCT, H100).rung.name == "gemm_any_shape"
    assert tuned.recall(H100, PRODUCT) is None
    with pytest.warns(UserWarning, match="is not remembered .* move it away"):
        tuned.remember(H100, PRODUCT, CHOICE)
    assert tuning_file.read_bytes() == content


def test_a_folder_in_its_place(tuning_file):
    tuning_file.mkdir()
    with pytest.warns(UserWarning, match="is ignored"):
        assert tuned.recall(H100, PRODUCT) is None


def test_an_empty_file_holds_no_choices_yet(tuning_file):
    tuning_file.touch()
    tuned.remember(H100, PRODUCT, CHOICE)
    assert tuning_file.read_text() == SAMPLE


def test_a_link_is_followed_into_a_new_folder(tuning_file):
    tuning_file.symlink_to(target := tuning_file.parent / "elsewhere" / "choices.json")
    tuned.remember(H100, PRODUCT, CHOICE)
    assert tuning_file.is_symlink()
    assert target.read_text() == SAMPLE


A, B = small_integers((16, 256), "float16"), small_integers((256, 24), "float16", 1)


def is_split(function, **options):
    with watching() as launches:
        assert_equal(function(A, B, **options), exact(A, B))
    return "sum_parts" in kernel_names(launches)


def test_a_remembered_choice_is_used_unless_the_caller_has_one():
    earlier = ks.GemmOperation(16, 24, 256)
    assert not is_split(ks.matmul)
    tuned.remember(card(), imagined_product(16, 24, 256), GemmConfig(split_k=2))
    later = ks.GemmOperation(16, 24, 256)
    assert is_split(ks.matmul)
    assert is_split(later.run, workspace=np.empty(later.get_workspace_size(), np.uint8))
    assert not is_split(ks.splitk_gemm, split_k=1)
    assert not is_split(earlier.run)


@pytest.mark.parametrize("config", [GemmConfig((100, 100)), GemmConfig((128, 256), stages=16)])
def test_a_remembered_choice_that_cannot_run_is_passed_over(config):
    tuned.remember(card(), imagined_product(16, 24, 256), config)
    assert not is_split(ks.matmul)
    assert not is_split(ks.GemmOperation(16, 24, 256).run)
