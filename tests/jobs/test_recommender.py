"""A user makes an operator with the kit's commands, and trains with it and with tables that two ranks share."""

import json
import os
import shutil
import sys
from pathlib import Path

import braidflow as flow
from tests.distributed.ranks import run_job, run_ranks

HERE = Path(__file__).parent
BRAIDFLOW = [sys.executable, "-m", "braidflow"]


def described(name):
    return {"name": name, "param_type": "required", "format": ["ND"], "type": ["float"]}


PROTOTYPE = {
    "op": "RowDot",
    "input_desc": [described("x"), described("y")],
    "output_desc": [described("score")],
    "attr": [{"name": "scale", "param_type": "optional", "type": "float", "default_value": 1.0}],
}


def test_two_ranks_in_a_graph_train_as_one_plain_process(tmp_path):
    (tmp_path / "row_dot.json").write_text(json.dumps([PROTOTYPE]))
    run_job([*BRAIDFLOW, "op", "new", tmp_path / "row_dot.json", "-o", tmp_path / "shop", "--vendor", "shop"])
    shutil.copy(HERE / "row_dot.py", tmp_path / "shop" / "shop_row_dot")
    found = {"BRAIDFLOW_CUSTOM_OP_PATH": os.fspath(tmp_path / "shop")}
    assert "4 of 4 cases ok" in run_job([*BRAIDFLOW, "op", "test", "shop.row_dot", "--mode", "sim"], **found).stdout

    program = HERE / "recommend.py"
    run_job([sys.executable, program, "plain", tmp_path / "plain.pt"])
    job = run_job([*BRAIDFLOW, "launch", "-n", "2", program, "graph", tmp_path / "graph.pt"], **found)
    assert sorted(job.stdout.splitlines()) == ["rank 0 holds [21, 14] rows", "rank 1 holds [20, 13] rows"]
    plain, graph = flow.load(tmp_path / "plain.pt"), flow.load(tmp_path / "graph.pt")
    flow.testing.assert_close(graph, plain, rtol=1e-4, atol=1e-4)
    assert graph["losses"][-1] < graph["losses"][0] / 20


def print_in_turns():
    """Each rank starts its line before the other ends its own."""
    print("rank", flow.env.get_rank(), end=" ")
    flow.distributed.barrier()
    print("reports")


def test_the_lines_that_ranks_print_stay_whole():
    assert sorted(run_ranks(2, print_in_turns).stdout.splitlines()) == ["rank 0 reports", "rank 1 reports"]
