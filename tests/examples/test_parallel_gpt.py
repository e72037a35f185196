"""Every way to spread the GPT over ranks follows the one-process losses."""

import numpy as np
import pytest

import braidflow as flow
from examples import char_gpt, parallel_gpt
from tests.distributed.ranks import run_ranks

SIZES = parallel_gpt.Sizes(characters=11, context=4, width=8, heads=2, layers=2)
STEPS = 4


def follow_one_process(configurations):
    flow.manual_seed(0)
    step = char_gpt.make_step("eager", char_gpt.GPT(*SIZES, dropout=0), 0.03, STEPS)
    batches = [char_gpt.random_windows(flow.arange(99) ** 2 % 11, 8, SIZES.context) for _ in range(STEPS)]
    expected = [step(batch).item() for batch in batches]
    assert expected[-1] < expected[0] - 0.3
    for configuration in configurations:
        flow.manual_seed(0)
        model, graph, _ = parallel_gpt.build(**configuration, sizes=SIZES, learning_rate=0.03, steps=STEPS)
        losses = [graph(parallel_gpt.spread(batch, model)).mean().item() for batch in batches]
        np.testing.assert_allclose(losses, expected, rtol=2e-5, err_msg=str(configuration))


def test_two_ranks():
    alone = [{"data": 2}, {"tensor": 2}, {"pipeline": 2, "micro_batches": 4}]
    zero = [{"data": 2, "zero": stage, "micro_batches": 2} for stage in (1, 2, 3)]
    run_ranks(2, follow_one_process, alone + zero)


def test_four_ranks():
    square = [
        {"data": 2, "tensor": 2},
        {"data": 2, "pipeline": 2, "micro_batches": 2},
        {"tensor": 2, "pipeline": 2, "micro_batches": 2},
    ]
    zero = [{**mesh, "zero": stage} for mesh, stage in [*((square[0], each) for each in (1, 2, 3)), (square[1], 3)]]
    run_ranks(4, follow_one_process, square + zero)


def test_the_command_in_one_process(capsys):
    losses = parallel_gpt.main("--context 4 --width 8 --heads 2 --layers 1 --batch-size 8 --steps 30".split())
    assert losses[-1] < losses[0] - 0.1
    assert f"step 30: loss {losses[-1]:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data 2 --tensor 2", "start it with `braidflow launch -n 4`"),
        ("--tensor 3", "--heads 4 must be a multiple of --tensor 3"),
        ("--micro-batches 5", "--batch-size 32 must be a multiple of --micro-batches 5"),
        ("--pipeline 5", "--pipeline 5 needs as many --layers, but got 4"),
        ("--data 0", "--data must be at least 1"),
    ],
)
def test_bad_input(arguments, message, capsys):
    with pytest.raises(SystemExit):
        parallel_gpt.main(arguments.split())
    assert message in capsys.readouterr().err
