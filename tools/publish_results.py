"""Store a run in common/results, and redraw the docs' plots and tables from it.

Usage: python tools/publish_results.py FILE...
Each is the results.json of `kernelsteps run`, or a file of `kernelsteps study`.
"""

import re
import sys
from pathlib import Path

from kernelsteps.course import attention_tables, report, stored, studies, study_report
from kernelsteps.measure.results import Results, load

ROOT = Path(__file__).resolve().parents[1]
START, END = "<!-- Drawn by tools/publish_results.py. -->", "<!-- End of drawn text. -->"
HEADLINE_STUDIES = "fp8", "gemv", "few_rows", "grouped", "conv2d", "nf4", "adam8"


def _file_name(results: Results) -> str:
    return re.sub("[^a-z0-9]+", "-", results.machine.card.lower()).strip("-") + ".json"


def _study_text(runs: dict[str, Results]) -> list[str]:
    sections, said = ["## The operators"] * bool(runs), ""
    for run in runs.values():
        if (origin := report.provenance(run)) != said:
            sections.append(said := origin)
        sections.append(study_report.Findings(run).table().markdown())
    return sections


def drawn_text(results: Results) -> dict[Path, str]:
    """What stands between the markers of each page, with the same card's studies."""
    files = {name: stored.STUDIES / name / _file_name(results) for name in studies.STUDIES}
    runs = {name: load(file) for name, file in files.items() if file.exists()}
    headed = [runs[name] for name in HEADLINE_STUDIES if name in runs]
    main, *others = (table.markdown() for table in report.dispatch_tables(results))
    layers = [table.markdown() for table in report.layer_tables(results)]
    attention = attention_tables.library(results)
    sections = [
        report.provenance(results),
        "## The library",
        "![ks.matmul against its peers, shape by shape](dispatch.png)",
        main,
        *others,
        "## The rungs",
        "![The speed of each rung](ladder.png)",
        *(table.markdown() for table in report.rung_tables(results)),
        "## 4-bit weights",
        "![Each W4A16 rung's speedup against the number of tokens](w4a16.png)",
        *layers,
        "## 8-bit activations",
        "![Each W4A8 rung's speedup against the number of tokens](w4a8.png)",
        "![The library's speedup in each format against the number of tokens](formats.png)",
        *(table.markdown() for table in report.eight_bit_tables(results)),
        "## Attention",
        "![The speed of each attention rung](attention.png)",
        *(table.markdown() for table in attention + report.attention_rung_tables(results)),
        *_study_text(runs),
    ]
    headlines = (
        report.stage_table(results).markdown(),
        *layers[:1],
        *(t.markdown() for t in attention[:1]),
        *([study_report.summary(headed).markdown()] if headed else []),
    )
    return {
        ROOT / "README.md": "\n\n".join(headlines),
        ROOT / "docs/results.md": "\n\n".join(sections),
    }


def publish(path: Path) -> None:
    """Only a whole, correct run of committed sources is published."""
    results = load(path)
    study = next((race.ladder for race in results.races if race.ladder in studies.STUDIES), None)
    if results.failures or not (study or (report.dispatch_tables(results) and results.bandwidths)):
        raise ValueError(f"{path} has wrong results, or is neither a study nor a whole run")
    if not results.commit or results.commit.endswith("+edits"):
        raise ValueError(f"{path} was not measured on committed sources")
    folder = stored.STUDIES / study if study else stored.FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    results.save(folder / _file_name(results))
    if study:  # which is drawn with the same card's run
        results = load(stored.FOLDER / _file_name(results))
    else:
        for file, png in report.pictures(results).items():
            (ROOT / "docs" / file).write_bytes(png)
    for page, text in drawn_text(results).items():
        old = page.read_text(encoding="utf-8")
        before, after = old.partition(START)[0], old.partition(END)[2]
        page.write_text(f"{before}{START}\n\n{text}\n\n{END}{after}", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        for name in sys.argv[1:]:
            publish(Path(name))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
