"""`flow.distributed` and `flow.comm` on real ranks. Each case runs on every rank, and all share one launch."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import braidflow as flow
import braidflow.distributed as dist
from braidflow.runtime import communicator, mpi
from tests.distributed.ranks import run_ranks

RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS = range(SIZE)
CASES = []


def case(function):
    CASES.append(function)
    return function


def values(rank, shape=(2, 5), dtype=np.float32):
    return np.random.default_rng(rank).integers(-4, 5, shape).astype(dtype)


def own(*arguments):
    return flow.tensor(values(RANK, *arguments))


def check(tensor, expected):
    np.testing.assert_array_equal(tensor.tolist(), expected)


@case
def reductions():
    ops = {"SUM": np.add, "PRODUCT": np.multiply, "MIN": np.minimum, "MAX": np.maximum}
    bitwise = {"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor}
    for dtype in (np.float32, np.float64, np.float16, np.int64, np.int8, np.uint8, np.bool_):
        for name, combine in (ops if np.dtype(dtype).kind == "f" else ops | bitwise).items():
            for shape in ((2, 5), (), (0, 3)):
                tensor = flow.tensor(np.asarray(values(RANK, shape, dtype)))
                assert dist.all_reduce(tensor, dist.ReduceOp[name]) is None
                expected = combine.reduce([values(rank, shape, dtype) for rank in RANKS], dtype=dtype)
                np.testing.assert_array_equal(tensor.numpy(), expected)
    mean, peak = own(), flow.tensor([float("nan") if RANK == rank else 1.0 for rank in RANKS])
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    check(mean, sum(map(values, RANKS)) / np.float32(SIZE))
    assert peak.isnan().all()
    tensor = own()
    dist.reduce(tensor, SIZE - 1)
    check(tensor, sum(map(values, RANKS)) if RANK == SIZE - 1 else values(RANK))


@case
def narrow_floats_are_summed_wide_and_all_get_the_same_bits():
    for dtype, large in ((flow.bfloat16, 256.0), (flow.float16, 2048.0)):
        tensor = flow.tensor([large if RANK == rank else 1.0 for rank in RANKS], dtype=dtype)
        dist.all_reduce(tensor)
        check(tensor, [large + SIZE - 1] * SIZE)
    for count in (7, 100_003):
        tensor, found = flow.tensor(np.random.default_rng(RANK).standard_normal(count, np.float32)), [None] * SIZE
        dist.all_reduce(tensor)
        dist.all_gather_object(found, tensor.numpy().tobytes())
        assert len(set(found)) == 1


@case
def only_a_column_changes():
    for root in RANKS:
        matrix, expected = own(), values(RANK)
        dist.broadcast(matrix[:, 1], root)
        dist.all_reduce(matrix[:, 3])
        expected[:, 1], expected[:, 3] = values(root)[:, 1], sum(map(values, RANKS))[:, 3]
        check(matrix, expected)
    images = own((2, 3, 2, 2))
    images = images.contiguous(memory_format=flow.channels_last) if RANK else images
    dist.all_reduce(images)
    check(images, sum(values(rank, (2, 3, 2, 2)) for rank in RANKS))


@case
def gathering_and_scattering():
    everyone = [values(rank) for rank in RANKS]
    uneven = [flow.empty(rank, 2) for rank in RANKS]
    dist.all_gather(uneven, own((RANK, 2)))
    assert [each.tolist() for each in uneven] == [values(rank, (rank, 2)).tolist() for rank in RANKS]
    whole = flow.zeros(SIZE, 2, 5)
    whole[RANK] = own()
    dist.all_gather_into_tensor(whole, whole[RANK])
    check(whole, everyone)
    parts = [flow.empty(2, 5) for _ in RANKS] if RANK == 0 else None
    dist.gather(own(), parts)
    if parts:
        check(flow.stack(parts), everyone)
    tensor = flow.empty(2, 5)
    dist.scatter(tensor, parts and parts[::-1], src=0)
    check(tensor, everyone[SIZE - 1 - RANK])
    stacked = [values(rank, (SIZE, 2, 5)) for rank in RANKS]
    dist.reduce_scatter(tensor, list(own((SIZE, 2, 5))), dist.ReduceOp.MAX)
    check(tensor, np.max(stacked, 0)[RANK])
    whole = own((SIZE, 2, 5))
    dist.reduce_scatter_tensor(whole[RANK], whole)
    check(whole[RANK], sum(stacked)[RANK])


@case
def all_to_all():
    results = [flow.empty(rank + 1, dtype=flow.int64) for rank in RANKS]
    dist.all_to_all(results, [flow.full((RANK + 1,), 10 * RANK + rank) for rank in RANKS])
    assert [each.tolist() for each in results] == [[10 * rank + RANK] * (rank + 1) for rank in RANKS]
    tensor = flow.arange(SIZE) + 10 * RANK
    dist.all_to_all_single(tensor, tensor)
    check(tensor, [10 * rank + RANK for rank in RANKS])
    result = flow.empty(RANK * SIZE, 2)
    dist.all_to_all_single(result, flow.full((sum(RANKS), 2), float(RANK)), [RANK] * SIZE, list(RANKS))
    check(result[:, 1], np.repeat(RANKS, RANK))


@case
def objects():
    found = [None] * SIZE
    dist.all_gather_object(found, {"rank": RANK, "tensor": flow.tensor(RANK)})
    assert [(each["rank"], each["tensor"].item()) for each in found] == list(zip(RANKS, RANKS))
    dist.gather_object("x" * RANK, found if RANK == 0 else None)
    assert RANK or found == ["x" * rank for rank in RANKS]
    dist.scatter_object_list(one := [None], found if RANK == 0 else None)
    dist.broadcast_object_list(pair := [RANK, None], SIZE - 1)
    assert (one, pair) == (["x" * RANK], [SIZE - 1, None])


@case
def handles_and_groups():
    tensor = own()
    handle = dist.all_reduce(tensor, async_op=True)
    assert handle.wait(timedelta(seconds=60)) and handle.is_completed() and handle.result()[0] is tensor
    members = sorted({0, SIZE - 1})
    group, tensor = dist.new_group(members), own()
    if RANK in members:
        assert (dist.get_rank(group), dist.get_world_size(group)) == (members.index(RANK), len(members))
        dist.all_reduce(tensor, group=group)
        check(tensor, sum(map(values, members)))
        dist.broadcast(tensor := own(), group=group, group_src=len(members) - 1)
        check(tensor, values(SIZE - 1))
    else:
        with pytest.warns(UserWarning, match="does not belong"):
            dist.all_reduce(tensor, group=group)
        assert dist.get_rank(group) == -1


@case
def oneflow_spellings():
    flow.comm.all_reduce(total := own())
    flow.comm.broadcast(copy := own(), 0)
    flow.comm.reduce(reduced := own(), 0)
    check(total, sum(map(values, RANKS)))
    check(copy, values(0))
    check(reduced, values(RANK) if RANK else total.numpy())
    parts, swapped = ([flow.zeros(2, 5) for _ in RANKS] for _ in range(2))
    flow.comm.gather(own(), parts)
    flow.comm.scatter(copy, parts)
    check(copy, values(RANK))
    flow.comm.all_gather(parts, copy)
    flow.comm.all_to_all(swapped, parts)
    check(flow.stack(swapped), [values(RANK)] * SIZE)
    flow.comm.reduce_scatter(copy, parts)
    check(copy, SIZE * values(RANK))
    flow.comm.barrier()
    assert (flow.env.get_rank(), flow.env.get_local_rank(), flow.env.get_node_size()) == (RANK, RANK, 1)


ALONE_TOO = list(CASES)


@case
def messages():
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    # Every rank receives first, and waits in the other order.
    first, second, tagged = flow.empty(2, 5), flow.zeros(300_000, 2), flow.empty((), dtype=flow.bfloat16)
    receipts = [dist.irecv(first, before), dist.irecv(second[:, 0], before), dist.irecv(tagged, before, tag=7)]
    dist.send(flow.tensor(RANK, dtype=flow.bfloat16), after, tag=7)
    sends = [dist.P2POp(dist.isend, each, after) for each in (own(), own((300_000,)))]
    for handle in [*receipts[::-1], *dist.batch_isend_irecv(sends)]:
        handle.wait()
    check(first, values(before))
    check(second.t(), [values(before, (300_000,)), np.zeros(300_000)])
    assert tagged.item() == before
    if RANK:
        dist.send(flow.tensor([RANK]), 0, tag=1)
    else:
        tensor = flow.tensor([0])
        assert sorted((dist.recv(tensor, tag=1), tensor.item()) for _ in RANKS[1:]) == [(1, 1), (2, 2)]
    flow.comm.send(own((RANK, 2), np.int8), after)
    assert flow.comm.recv(before).tolist() == values(before, (before, 2)).tolist()
    dist.send(flow.ones(3), after)
    with pytest.raises(RuntimeError, match=rf"(?s)rank {before}: send\(shape=\(3,\).*recv\(shape=\(4,\)"):
        dist.recv(flow.ones(4), before)


@case
def nobody_waits_who_need_not():
    """Rank 1 starts only when rank 0 has announced, queued a collective and computed something else."""
    mark, tensor = Path(os.environ["FOLDER"], "ahead"), own()
    while RANK == 1 and not mark.exists():
        time.sleep(0.01)
    assert communicator.announce("news", [0, 1], RANK) == 0 if RANK < 2 else True
    handle = dist.all_reduce(tensor, async_op=True)
    assert (flow.ones(300, 300) * 2).sum().item() == 180_000
    if RANK == 0:
        assert not handle.is_completed()
        mark.touch()
    assert communicator.share("ranks", RANKS, RANK) == list(RANKS)
    check(tensor, sum(map(values, RANKS)))


@case
def disagreements_show_each_rank_and_line():
    odd = RANK == 1
    calls = {
        r"shape=\(3,\)": lambda: dist.all_reduce(flow.ones(3 if odd else 2), async_op=True),
        "float64": lambda: dist.all_reduce(flow.ones(2, dtype=flow.float64 if odd else None), async_op=True),
        "src=1": lambda: dist.broadcast(flow.ones(2), int(odd), async_op=True),
        "op=MAX": lambda: dist.all_reduce(flow.ones(2), dist.ReduceOp["MAX" if odd else "SUM"], async_op=True),
        "barrier": lambda: dist.barrier(async_op=True) if odd else dist.all_reduce(flow.ones(2), async_op=True),
    }
    for difference, call in calls.items():
        line = rf"at '.*test_collectives.py', line {call.__code__.co_firstlineno}\n"
        with pytest.raises(RuntimeError, match=rf"ranks 0, 2: .* {line}  rank 1: .*{difference}.* {line}"):
            call().wait()
    with pytest.raises(RuntimeError, match="rank 0 sends 1 elements to rank 1, which expects 2"):
        dist.all_to_all_single(flow.ones(SIZE * (1 + odd)), flow.ones(SIZE), async_op=True).wait()
    with pytest.raises(RuntimeError, match=r"ranks 0, 2: this.*\n  rank 1: that"):
        communicator.share("that" if odd else "this", RANKS, None)


@case
def a_late_error_on_one_rank_reaches_all():
    loss = flow.nn.functional.cross_entropy(flow.ones(2, 3), flow.tensor([0, 7 if RANK == 1 else 1]))
    dist.all_reduce(loss)
    with pytest.raises(IndexError if RANK == 1 else RuntimeError, match="rank 1"):
        loss.item()
    picked = flow.ones(3)[flow.tensor([7 if RANK == 2 else 0])]
    total = picked.to_global(flow.placement.all("cpu"), flow.sbp.partial_sum).to_global(sbp=flow.sbp.broadcast)
    with pytest.raises(IndexError if RANK == 2 else RuntimeError, match="rank 2"):
        total.to_local().tolist()


@case
def a_forked_child_computes_and_cannot_communicate():
    dist.all_reduce(tensor := own())
    if (child := os.fork()) == 0:
        check(tensor * 2, 2 * sum(map(values, RANKS)))
        with pytest.raises(RuntimeError, match=f"only rank {RANK}'s own process"):
            dist.all_reduce(tensor)
        # This runs the exit handlers, which must leave MPI alone.
        sys.exit(17)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 17
    assert sum(flow.utils.data.DataLoader(range(4), num_workers=1)).item() == 6


def all_cases():
    assert not dist.is_initialized()
    dist.init_process_group("nccl", rank=RANK, world_size=SIZE)
    assert dist.is_initialized() and dist.get_backend() == "nccl"
    for each in CASES:
        each()
    # Again with messages in many chunks, and a handshake through a tree of several levels.
    mpi.CHUNK_BYTES, communicator._FAN_OUT = 24, 1
    for each in (only_a_column_changes, gathering_and_scattering, objects, disagreements_show_each_rank_and_line):
        each()
    assert communicator.announce("news", [2, 0, 1], RANK) == 2
    dist.destroy_process_group()
    assert not dist.is_initialized()


def test_three_ranks(tmp_path):
    assert run_ranks(3, all_cases, FOLDER=str(tmp_path)).stderr == ""


@pytest.mark.parametrize("each", ALONE_TOO)
def test_one_process_needs_no_mpi(each):
    each()
    assert "mpi4py" not in sys.modules


def huge_messages():
    tensor = flow.full((2**31 + 5,), RANK + 1, dtype=flow.uint8)
    dist.all_reduce(tensor)
    assert tensor.min().item() == tensor.max().item() == 3
    tensor[-1] = 10 + RANK
    dist.broadcast(tensor, 1)
    assert tensor[-2:].tolist() == [3, 11]


@pytest.mark.huge
def test_messages_of_over_two_gibibytes():
    run_ranks(2, huge_messages)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: dist.init_process_group("ucc"), ValueError, "'gloo', 'nccl' or 'mpi'"),
        (lambda: dist.init_process_group("gloo", rank=0, world_size=2), RuntimeError, "rank 0 of 1.*braidflow launch"),
        (lambda: dist.init_process_group(timeout=5), TypeError, "timedelta"),
        (lambda: dist.new_group([0, 1]), ValueError, "from 0 to 0"),
        (lambda: dist.all_reduce([1]), TypeError, "expected a tensor"),
        (lambda: dist.all_reduce(flow.ones(1), "sum"), TypeError, "ReduceOp"),
        (lambda: dist.all_reduce(flow.ones(1), dist.ReduceOp.BOR), RuntimeError, "BOR"),
        (lambda: dist.all_reduce(flow.ones(1), group=0), TypeError, "new_group"),
        (lambda: dist.all_reduce(flow.ones(1, device="meta")), RuntimeError, "meta"),
        (lambda: dist.broadcast(flow.ones(1), 1), ValueError, "rank 1 is not in the group"),
        (lambda: dist.all_gather([], flow.ones(1)), RuntimeError, "each of 1 ranks"),
        (lambda: dist.all_gather([flow.ones(2)], flow.ones(1)), RuntimeError, "shape"),
        (lambda: dist.all_gather([flow.ones(1).long()], flow.ones(1)), ValueError, "one dtype"),
        (lambda: dist.gather(flow.ones(1)), ValueError, "gather_list"),
        (lambda: dist.all_to_all_single(flow.ones(2), flow.ones(2), [1]), RuntimeError, "cannot cut"),
        (lambda: dist.send(flow.ones(1), 0), ValueError, "must not be this one"),
        (lambda: dist.recv(flow.ones(1)), ValueError, "no other rank"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert not dist.is_initialized()
