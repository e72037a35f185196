"""The context's promises about threads, processes, memory and caches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import braidflow as flow
from braidflow.backends import opencl
from braidflow.backends.common.elementwise import map_elements
from braidflow.backends.common.program import Program
from braidflow.backends.opencl import context
from braidflow.kernel.targets.processor import cross_compiling
from tests.support import run_program


def output(source, **environment):
    child = run_program(source, timeout=240, **environment)
    assert (child.returncode, child.stderr) == (0, "")
    return child.stdout


def driver():
    return opencl.driver(flow.empty(1, device="opencl").device)


def test_one_context_made_on_first_use_from_any_thread():
    output("""
        import sys, threading
        from braidflow.backends import opencl
        layer = flow.nn.Linear(2, 2)
        flow.compile(layer)(flow.ones(2)).sum().backward()
        with flow.autocast("opencl"):
            flow.synchronize(), flow.device("opencl"), flow.opencl.empty_cache()
        assert flow.opencl.memory_allocated() == 0 and "pyopencl" not in sys.modules
        assert flow.opencl.is_available() and flow.opencl.get_device_name() and not opencl.contexts

        import pyopencl
        made, make, results, start = [], pyopencl.Context, [], threading.Barrier(8)
        pyopencl.Context = lambda devices: made.append(1) or make(devices)
        def work(number):
            start.wait()
            results.append(flow.tensor([number]).float().to("opencl" if number % 2 else "opencl:0"))
        threads = [threading.Thread(target=work, args=[number]) for number in range(8)]
        [each.start() for each in threads], [each.join() for each in threads]
        assert made == [1] and sum(results[1:], results[0]).item() == 28
    """)


@pytest.mark.parametrize(
    "preparation, environment, message",
    [
        ("", {"BRAIDFLOW_OPENCL": "0"}, "turned off by BRAIDFLOW_OPENCL"),
        ("sys.modules['pyopencl'] = None", {}, "pip install 'braidflow[opencl]'"),
        ("", {"OCL_ICD_VENDORS": None}, "no OpenCL driver was found"),
    ],
)
def test_without_opencl(tmp_path, preparation, environment, message):
    source = f"""
        import sys
        {preparation}
        assert not flow.opencl.is_available() and flow.opencl.device_count() == 0
        try:
            flow.ones(2).to("opencl")
        except RuntimeError as error:
            print(error)
        assert flow.ones(2).sum() == 2
    """
    assert message in output(source, **{name: value or str(tmp_path) for name, value in environment.items()})


def test_a_bad_device_index_lists_the_devices():
    with pytest.raises(RuntimeError, match="there is no device opencl:99: opencl:0 is "):
        flow.ones(2, device="opencl:99")


def test_collectives_take_a_device_tensor():
    source = """
        flow.distributed.init_process_group()
        flow.distributed.all_reduce(x := flow.ones(2).to("opencl"))
        print(x.device, x.tolist())
    """
    assert "opencl:0 [1.0, 1.0]" in output(source)


def test_threads_share_kernels_with_flat_memory(frequent_switches):
    x, start = flow.arange(64.0).to("opencl"), threading.Barrier(8)

    def work(number):
        start.wait()
        for step in range(150):
            assert (x * float(number) + float(step)).tolist() == [at * number + step for at in range(64)]

    sizes = []
    for _ in range(2):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
        sizes.append((flow.opencl.memory_allocated(), len(driver()._programs), driver().pool.managed_bytes))
    assert sizes[1][0] <= sizes[0][0] and sizes[1][1] == sizes[0][1]
    # At worst each thread holds two results at once.
    assert sizes[1][2] - sizes[0][2] <= 8 * 2 * x.nbytes


def test_binaries_are_cached_and_damage_only_costs_time(tmp_path):
    source = """
        import pyopencl
        make, sources = pyopencl.Program.__init__, []
        def noted(self, *arguments):
            sources.append(len(arguments) == 2)
            make(self, *arguments)
        pyopencl.Program.__init__ = noted
        x = flow.tensor([1.0, 2.0]).to("opencl")
        print((x + x).tolist(), sum(sources))
    """

    def builds():
        return output(source, BRAIDFLOW_CACHE_DIR=str(tmp_path))

    assert [builds(), builds()] == ["[2.0, 4.0] 1\n", "[2.0, 4.0] 0\n"]
    (entry,) = tmp_path.glob("opencl_*")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert builds() == "[2.0, 4.0] 1\n"
    # An entry that is whole, but which the driver refuses.
    rewrite = f"flow.kernel.disk_cache.write({entry.name!r}, b'not a binary' * 9)"
    output(rewrite, BRAIDFLOW_CACHE_DIR=str(tmp_path))
    assert builds() == "[2.0, 4.0] 1\n"


def test_a_home_that_takes_no_cache_only_costs_time(tmp_path, monkeypatch):
    for name in ("BRAIDFLOW_CACHE_DIR", "POCL_CACHE_DIR", "PYOPENCL_NO_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    # A file in the way stops even the superuser.
    (tmp_path / ".cache").write_text("")
    (scratch := tmp_path / "scratch").mkdir()
    source = 'print((flow.ones(2).to("opencl") * 3).tolist())'
    assert output(source, HOME=str(tmp_path), TMPDIR=str(scratch)) == "[3.0, 3.0]\n"
    assert not list(scratch.iterdir())


def test_new_threads_reuse_kernel_objects(monkeypatch):
    x, results = flow.ones(5, device="opencl"), []
    assert (x * 3).sum().item() == 15
    monkeypatch.setattr(context.cl, "Kernel", None)
    for _ in range(3):
        thread = threading.Thread(target=lambda: results.append((x * 3).sum().item()))
        thread.start()
        thread.join()
    assert results == [15] * 3


def test_the_table_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(context, "_MOST_PROGRAMS", 2)
    monkeypatch.setattr(driver(), "_programs", {})
    x = flow.ones(1237).to("opencl")
    for _ in range(2):
        assert [each[0].item() for each in (x + x, x * x, x - x, -x)] == [2, 1, 0, -1]
    assert len(driver()._programs) == 2


def test_a_device_without_float64_trains():
    text = output("""
        import dataclasses, re
        from braidflow import nn
        driver = flow.empty(1, device="opencl")._storage.driver
        driver.target, compiled = dataclasses.replace(driver.target, has_float64=False), driver.compiled
        def checked(kernel):
            assert not re.search("double|fp64", kernel.text), kernel.text
            return compiled(kernel)
        driver.compiled = checked
        def losses(device):
            flow.manual_seed(0)
            with flow.device(device):
                model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.GELU(), nn.Linear(8, 3))
                x, labels = flow.randn(9, 4), flow.arange(9) % 3
                optimizer = flow.optim.Adam(model.parameters(), 0.05, eps=1e-3)
                for forward in [model, flow.compile(model)] * 2:
                    optimizer.zero_grad()
                    (loss := nn.functional.cross_entropy(forward(x), labels)).backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step()
                    yield loss.item()
        flow.testing.assert_close([*losses("opencl")], [*losses("cpu")], rtol=1e-3, atol=0)
        x = flow.tensor([0.5, 3.0, 100.0])
        flow.testing.assert_close((x.to("opencl") ** 1.7).cpu(), x**1.7)
        try:
            flow.ones(2, device="opencl").double()
        except TypeError as error:
            print(error)
    """)
    assert "opencl:0 has no float64" in text


def _total(*values):
    return sum(values[1:], values[0])


def summed_in_one_kernel(count):
    inputs = tuple(flow.tensor([float(number), 1.0]).to("opencl") for number in range(count))
    program = Program("total", [each._layout for each in inputs], [inputs[0]._layout])
    with cross_compiling(driver().target):
        map_elements(program, _total, [program.output()], program.inputs)
    return program.compile()(inputs)


@pytest.mark.parametrize("count", [60, 123])
def test_many_buffers_fit_the_smallest_limit_on_arguments(monkeypatch, count):
    launch, sizes = driver().launch, []

    def measured(compiled, tasks, arguments):
        sizes.append(sum(len(each) if isinstance(each, bytes) else 8 for each in arguments))
        launch(compiled, tasks, arguments)

    monkeypatch.setattr(driver(), "launch", measured)
    assert summed_in_one_kernel(count).tolist() == [sum(range(count)), count] and max(sizes) <= 1024


def test_too_many_buffers_are_refused():
    with pytest.raises(NotImplementedError, match="at most 124 tensors, not 125"):
        summed_in_one_kernel(124)
