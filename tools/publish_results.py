"""Store a run in common/results, and redraw the docs' plots and tables from it.

Usage: python tools/publish_results.py results/results.json
"""

import re
import sys
from pathlib import Path

from kernelsteps.course import attention_tables, report
from kernelsteps.measure.results import Results, load

ROOT = Path(__file__).resolve().parents[1]
START, END = "<!-- Drawn by tools/publish_results.py. -->", "<!-- End of drawn text. -->"


def drawn_text(results: Results) -> dict[Path, str]:
    """What stands between the markers of each page."""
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
    ]
    headlines = (
        report.stage_table(results).markdown(),
        *layers[:1],
        *(t.markdown() for t in attention[:1]),
    )
    return {
        ROOT / "README.md": "\n\n".join(headlines),
        ROOT / "docs/results.md": "\n\n".join(sections),
    }


def publish(path: Path) -> None:
    """Only a whole, correct run of committed sources is published."""
    results = load(path)
    if results.failures or not (report.dispatch_tables(results) and results.bandwidths):
        raise ValueError(f"{path} has wrong results, or is not a run of all the stages")
    if not results.commit or results.commit.endswith("+edits"):
        raise ValueError(f"{path} was not measured on committed sources")
    name = re.sub("[^a-z0-9]+", "-", results.machine.card.lower()).strip("-")
    (ROOT / "common/results").mkdir(exist_ok=True)
    results.save(ROOT / f"common/results/{name}.json")
    for file, png in report.pictures(results).items():
        (ROOT / "docs" / file).write_bytes(png)
    for page, text in drawn_text(results).items():
        old = page.read_text(encoding="utf-8")
        before, after = old.partition(START)[0], old.partition(END)[2]
        page.write_text(f"{before}{START}\n\n{text}\n\n{END}{after}", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        publish(Path(sys.argv[1]))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
