import json

from support import run_python

from bench.rows import ROWS


def test_every_row_runs_on_the_simulator(tmp_path):
    child = run_python("sim", "-m", "bench", "--smoke", "--json", tmp_path / "results.json")
    assert child.returncode == 0, child.stdout + child.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["machine"]["simulated"]
    assert list(results["rows"]) == list(ROWS)
    assert all(row["figures"] or "left out" in row["work"] for row in results["rows"].values())
