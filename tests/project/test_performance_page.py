"""One run fills the page's tables, and they show what it measured."""

import sys
from dataclasses import asdict
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))  # the benchmarks are not installed

from benchmarks import chart, page
from benchmarks.limits import METHODS
from benchmarks.record import Record
from benchmarks.results import NOT_RUN, Result
from benchmarks.rows import LIMITS
from benchmarks.settings import parse_settings
from benchmarks.suites import SUITES
from benchmarks.tables import TABLES

MACHINE = {"processor": "Some CPU", "cpus": 2, "kernel": "6.1", "python": "3.11", "gpu": None}


def document_of(*results, **machine):
    return {"machine": MACHINE | machine, "runs": 1, "results": [asdict(result) for result in results]}


class AnyFigures(dict):
    """Has every figure, and notes the rows and workloads that are asked for."""

    def __init__(self):
        c_rows = {row for row, _ in SUITES["page"].work if row.startswith(LIMITS)}
        ways = ((row, work, way, "gb_s") for row in c_rows for work in ("paged", "small") for way in METHODS)
        super().__init__(dict.fromkeys(ways))
        self.asked = set()

    def __getitem__(self, key):
        self.asked.add(key[:2])
        return 1.0


def test_the_page_suite_measures_just_what_the_tables_and_the_chart_show():
    record = Record([document_of()])
    record.figures = figures = AnyFigures()
    record.together = lambda keys: [figures[key] for key in keys]
    for name, table in TABLES.items():
        if not name.startswith("gpu_"):
            table(record=record)
    drawn = {(line.row, "sweep") for lines in chart._PANELS.values() for line in lines}
    assert figures.asked | drawn == SUITES["page"].work


def test_each_table_has_one_marker():
    marked = [match[2] for path in page.PAGES for match in page.MARKED.finditer(path.read_text())]
    assert sorted(marked) == sorted(TABLES)


def test_the_page_flag_chooses_that_suite_and_asks_for_the_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--page"])
    with pytest.raises(SystemExit):
        parse_settings()
    assert "--page needs --trace conversation_trace.jsonl" in capsys.readouterr().err

    (trace := tmp_path / "conversation_trace.jsonl").write_text('{"input_length": 512, "hash_ids": [1]}')
    sys.argv += ["--trace", str(trace)]
    assert {(row.name, name) for row in parse_settings().rows for name in row.workloads} == SUITES[
        "page"
    ].work


def test_the_page_changes_only_the_tables_that_it_has_figures_for():
    def polls(prefill, decode):
        times = {"prefill": prefill, "decode": decode}
        return document_of(
            *(Result("kvflow-sglang", "polls", role, {"p50_us": times[role]}) for role in times)
        )

    text = "<!-- table polls -->\nstale\n<!-- end -->\n<!-- table proxy -->\nkept\n<!-- end -->\n"
    rewritten = page.rewrite(text, Record([polls(31.0, 32.0), polls(77.0, 78.0)]))
    assert "| `kvflow-sglang` | 31 / 32 |" in rewritten
    assert "stale" not in rewritten
    assert "kept" in rewritten


def test_a_row_that_could_not_run_says_so_and_one_that_failed_fills_no_table():
    def table(case):
        rows = "kvflow-store-tcp", "kvflow-store-local"
        return TABLES["writing"](
            record=Record([document_of(*(Result(row, "writing", case, {}) for row in rows))])
        )

    assert table(NOT_RUN).count("not run") == 4
    with pytest.raises(KeyError):
        table("FAILED")


def test_a_gpus_results_leave_the_machine_of_the_other_tables_named():
    on_host, on_gpu = document_of(), document_of(processor="Another CPU", gpu="Some GPU")
    assert TABLES["machine"](record=Record([on_gpu, on_host])).endswith(
        "|\n| Some CPU | 2 | 6.1 | 3.11 | 1 |"
    )
    with pytest.raises(KeyError):
        TABLES["machine"](record=Record([on_gpu]))


def test_ratios_are_against_the_best_peer_on_that_path_and_the_best_of_c():
    figures = {"kvflow-tls": 3, "kvflow-tcp": 6, "kvflow-local": 8, "kvflow-shared": 12}
    figures |= {"nixl-tcp": 2, "mooncake-tcp": 3, "gloo": 1, "nixl-shm": 4}
    cases = [(work, op, "gb_s") for work in ("paged", "small") for op in ("pull", "push")]
    cases += [("latency", case, "p50_us") for case in ("read 4 KiB", "write 32 KiB")]
    results = [Result(row, work, case, {name: figures[row]}) for row in figures for work, case, name in cases]
    of_c = {"tcp writev": 6, "tcp vmsplice": 8, "vm_readv": 10, "memcpy": 12, "aes-gcm direct": 5}
    results += [Result(LIMITS, "paged", way, {"gb_s": rate}) for way, rate in of_c.items()]
    assert TABLES["ratios"](record=Record([document_of(*results)])).splitlines()[2:5] == [
        "| TCP, encrypted | 1.0× / 1.0× | 1.0× / 1.0× | 3.00× / 3.00× | 60% / 60% |",
        "| TCP, plain | 2.0× / 2.0× | 2.0× / 2.0× | 6.00× / 6.00× | 75% / 75% |",
        "| One host, ordinary memory | 2.0× / 2.0× | 2.0× / 2.0× | 8.00× / 8.00× | 80% / 80% |",
    ]


def test_a_ratio_comes_from_one_file():
    def run(**rates):
        return document_of(*(Result(row, "paged", "pull", {"gb_s": rate}) for row, rate in rates.items()))

    keys = [(row, "paged", "pull", "gb_s") for row in "ab"]
    assert Record([run(a=100), run(a=6, b=2)]).together(keys) == [6, 2]
    with pytest.raises(KeyError):
        Record([run(a=6), run(b=2)]).together(keys)
