"""The GPU platforms' own code, without a GPU.

The fake runtimes are specified by the installed torch's: a name that it lacks, or an argument that
it would refuse, fails. They cannot show what a driver does.
"""

import ast
import errno
import gc
import os
import subprocess
import sys
import tempfile
import weakref
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from packaging.requirements import Requirement

from manyrail import sdk
from manyrail.discovery import Plugins
from manyrail.reference.collectives import Collectives as ReferenceCollectives
from manyrail_platforms import cpu, cuda, rocm, xpu
from manyrail_platforms.gpu import entry
from manyrail_platforms.gpu.collectives import Collectives
from manyrail_platforms.gpu.transfers import upload_packed
from manyrail_platforms.gpu.vendor import GpuOptions

VENDORS = {module.VENDOR.name: module.VENDOR for module in (cuda, rocm, xpu)}
DEVICES = {
    "cuda": {"name": "H100", "major": 9, "minor": 0, "multi_processor_count": 132},
    "rocm": {
        "name": "MI300X",
        "gcnArchName": "gfx942:sramecc+:xnack-",
        "multi_processor_count": 304,
    },
    "xpu": {"name": "Max 1550", "sub_group_sizes": [16, 32]},
}
RUNTIME_NAMES = [
    "is_available",
    "current_device",
    "set_device",
    "device_count",
    "get_device_properties",
    "Event",
    "Stream",
    "stream",
    "synchronize",
    "empty_cache",
    "mem_get_info",
    "memory_reserved",
    "max_memory_reserved",
    "reset_peak_memory_stats",
    "graph",
    "graph_pool_handle",
    "CUDAGraph",
    "XPUGraph",
]
CPU = torch.device("cpu")
each_vendor = pytest.mark.parametrize("name", VENDORS)


class Machine:
    """One vendor's driver and device, with its torch and its Triton."""

    def __init__(self, name, monkeypatch, folder):
        self.name = name
        self._patch = monkeypatch
        self._folder = folder
        vendor = VENDORS[name]
        self.entry = entry.entry_for(replace(vendor, has_driver=lambda: True))
        self.runtime = getattr(torch, vendor.torch_module)
        self.calls = mock.Mock()
        for part in filter(lambda part: hasattr(self.runtime, part), RUNTIME_NAMES):
            fake = mock.create_autospec(getattr(self.runtime, part))
            self.calls.attach_mock(fake, part)
            monkeypatch.setattr(self.runtime, part, fake)
        self.runtime.current_device.return_value = 1
        self.has_device(**DEVICES[name])
        self.has_torch_for(name)
        self.has_triton_for(vendor.triton_backend)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "kernels"))

    def has_device(self, **properties):
        self.runtime.get_device_properties.return_value = SimpleNamespace(**properties)

    def has_torch_for(self, build):
        for name, field in {"cuda": "cuda", "rocm": "hip", "xpu": "xpu"}.items():
            self._patch.setattr(torch.version, field, "1.0" if name == build else None)

    def has_triton_for(self, backend):
        folder = self._folder / str(backend)
        (folder / "backends" / str(backend)).mkdir(parents=True)
        spec = ModuleSpec("triton", None)
        spec.submodule_search_locations = [str(folder)]
        self._patch.setattr(entry, "find_spec", lambda _: backend and spec)

    def platform(self, options=None):
        """Without its kernels, so that this process stays free of Triton."""
        from manyrail_platforms.gpu import platform

        self._patch.setattr(platform._TritonPlatform, "__init__", lambda *_: None)
        gpu = self.entry.create(options or GpuOptions())
        self.calls.mock_calls.clear()
        return gpu

    def called(self):
        return [name for name, *_ in self.calls.mock_calls]


@pytest.fixture
def machine(name, monkeypatch, tmp_path):
    return Machine(name, monkeypatch, tmp_path)


@pytest.fixture
def pinned(monkeypatch):
    """The buffers that were asked for as pinned memory, which only a GPU's torch has."""
    buffers = []
    empty = torch.empty

    def unpinned_empty(*shape, pin_memory=False, **keywords):
        tensor = empty(*shape, **keywords)
        buffers.extend([tensor] if pin_memory else [])
        return tensor

    monkeypatch.setattr(torch, "empty", unpinned_empty)
    return buffers


def test_without_a_driver_the_probes_are_quiet_and_import_nothing_heavy():
    script = """
import pathlib, sys
from manyrail_platforms import cuda, rocm, xpu
pathlib.Path.glob = lambda *_: iter(())
probes = [module.manyrail_platforms()[0].probe() for module in (cuda, rocm, xpu)]
print({(p.usable, p.priority) for p in probes}, {"torch", "triton", "numpy"} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "{(False, 0)} set()\n"


def test_importing_the_runtime_calls_no_device():
    script = """
import sys, torch
def watch(frame, event, _):
    if event == "call" and frame.f_globals["__name__"].startswith(("torch.cuda", "torch.xpu")):
        print(frame.f_code.co_name)
sys.setprofile(watch)
import manyrail_platforms.gpu.platform
print("imported")
torch.cuda.is_available()
sys.setprofile(None)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split()[:2] == ["imported", "is_available"]


@each_vendor
def test_a_healthy_machine_is_usable(machine):
    assert machine.entry.probe() == sdk.Probe(True, DEVICES[machine.name]["name"], 100)


@pytest.mark.parametrize(
    ("name", "build"), [(n, build) for n in VENDORS for build in ("cpu", *VENDORS) if build != n]
)
def test_a_wrong_torch_is_named_with_its_remedy(machine, build, monkeypatch):
    machine.has_torch_for(build)
    monkeypatch.setattr(entry, "distributions", lambda name: [name] * (name == "triton-xpu"))
    index = VENDORS[machine.name].torch_index
    found = machine.entry.probe()
    assert not found.usable
    assert f"is built for {build}, not {machine.name}" in found.reason
    remedy = f"`pip uninstall -y torch triton-xpu && pip install torch --index-url {index}`"
    assert remedy in found.reason
    assert machine.called() == []


@each_vendor
def test_the_remedy_uses_the_index_of_the_manual(name):
    manual = (Path(__file__).parents[2] / "docs" / "gpus.md").read_text()
    assert f"pip install torch --index-url {VENDORS[name].torch_index}\n" in manual


@each_vendor
def test_a_device_that_torch_cannot_open_is_explained(machine):
    machine.runtime.is_available.return_value = False
    found = machine.entry.probe()
    assert not found.usable
    assert "torch can use no device" in found.reason


@each_vendor
@pytest.mark.parametrize("backend", [None, "another"])
def test_a_missing_triton_or_another_vendors_is_explained(machine, backend):
    machine.has_triton_for(backend)
    found = machine.entry.probe()
    assert not found.usable
    assert "no Triton for" in found.reason
    assert VENDORS[machine.name].torch_index in found.reason


@pytest.mark.parametrize(
    ("name", "device", "reason"),
    [
        ("cuda", {"name": "T4", "major": 7, "minor": 5}, "T4 has compute capability 7.5"),
        ("rocm", {"name": "RX 6800", "gcnArchName": "gfx1030"}, "RX 6800 is gfx1030"),
    ],
)
def test_an_old_device_is_refused(machine, device, reason):
    machine.has_device(**device)
    found = machine.entry.probe()
    assert not found.usable
    assert reason in found.reason


@pytest.mark.parametrize(
    ("name", "device", "table"),
    [
        ("cuda", {"major": 8}, "sm_80"),
        ("cuda", {"major": 9}, "sm_90"),
        ("cuda", {"major": 10}, "sm_100"),
        ("cuda", {"major": 12}, "sm_80"),
        ("rocm", {"gcnArchName": "gfx90a:sramecc+:xnack-"}, "gfx90a"),
        ("rocm", {"gcnArchName": "gfx950"}, "gfx950"),
        ("rocm", {"gcnArchName": "gfx1200"}, "gfx1201"),
        ("rocm", {"gcnArchName": "gfx1151"}, "gfx1100"),
        ("xpu", {"sub_group_sizes": [8, 16, 32]}, "dg2"),
        ("xpu", {"sub_group_sizes": [16, 32]}, "pvc"),
    ],
)
def test_a_device_gets_the_nearest_table(name, device, table):
    assert VENDORS[name].table_for(SimpleNamespace(**device)) == table


@pytest.mark.parametrize(
    ("name", "device", "compute_units"),
    [
        ("cuda", {"multi_processor_count": 114}, 114),
        ("rocm", {"multi_processor_count": 38}, 38),
        ("rocm", {"gcnArchName": "gfx1102", "multi_processor_count": 16}, 32),
    ],
)
def test_the_compute_units_are_the_devices_own(machine, device, compute_units):
    pytest.importorskip("triton")
    machine.has_device(**DEVICES[machine.name] | device)
    launcher = machine.entry.create(GpuOptions()).kernels().shared
    assert launcher.table.compute_units == compute_units


@pytest.mark.parametrize(("name", "table"), [("cuda", "gfx942"), ("rocm", "sm_90")])
def test_another_vendors_table_is_refused(machine, table):
    with pytest.raises(sdk.PlatformError, match=f"{machine.name}.table is '{table}', not one of"):
        machine.entry.create(GpuOptions(table=table))


@each_vendor
@pytest.mark.parametrize(("first", "taken"), [(None, [0, 1, 2]), (1, [1, 2, 3])])
def test_each_local_rank_takes_its_own_device(machine, first, taken):
    machine.runtime.device_count.return_value = 4
    for local_rank, index in enumerate(taken):
        gpu = machine.platform(machine.entry.place(GpuOptions(device=first), local_rank, 3))
        assert gpu.device.index == index
        machine.runtime.set_device.assert_called_with(index)


@each_vendor
def test_a_cluster_is_asked_for_gpus(machine):
    assert machine.entry.resource == "GPU"


@each_vendor
def test_too_few_devices_are_counted(machine):
    machine.runtime.device_count.return_value = 2
    with pytest.raises(sdk.PlatformError, match=r"3 processes .* GPU each, but torch sees only 2"):
        machine.entry.place(GpuOptions(), 0, 3)
    for device, error in {2: f"{machine.name}.device=2, but", -1: "must not be negative"}.items():
        with pytest.raises(sdk.PlatformError, match=error):
            machine.platform(GpuOptions(device=device))


@pytest.mark.parametrize(
    ("backend", "before", "after"),
    [
        ("nccl", {}, {"NCCL_SOCKET_IFNAME": "=lo"}),
        ("nccl", {"NCCL_SOCKET_IFNAME": "ib"}, {"NCCL_SOCKET_IFNAME": "ib"}),
        ("xccl", {}, {"CCL_KVS_IFACE": "lo", "FI_TCP_IFACE": "lo"}),
    ],
)
def test_the_vendors_library_is_kept_to_the_ranks_interface(monkeypatch, backend, before, after):
    seen = []
    context = SimpleNamespace(fallback=lambda *_: seen.append(dict(os.environ)))
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(before))
        Collectives(context, SimpleNamespace(backend=backend, address="127.0.0.1"))
    assert seen == [after]


@each_vendor
def test_the_faked_properties_are_ones_that_torch_declares(name):
    wanted = f"_{VENDORS[name].torch_module.title()}DeviceProperties"
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    source = stubs[stubs.index(f"class {wanted}:") :].split("\n\n")[0]
    fields = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.AnnAssign)]
    assert DEVICES[name].keys() <= {field.target.id for field in fields}


@each_vendor
def test_the_warning_says_how_to_silence_it_and_that_works(machine, caplog):
    machine.has_torch_for("cpu")
    plugins = Plugins({machine.name: machine.entry})
    plugins.register(cpu)
    assert plugins.choose_platform(None).name == "cpu"
    assert "--platform cpu" in caplog.text
    caplog.clear()
    assert plugins.choose_platform("cpu").name == "cpu"
    assert not caplog.text


@each_vendor
def test_the_interpreter_cannot_pass_for_hardware(machine, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(sdk.PlatformError, match="TRITON_INTERPRET is set"):
        machine.platform()


def test_emulation_without_triton_says_how_to_install_it(monkeypatch):
    for module in ("triton", "manyrail_platforms.gpu.platform"):  # the second imports the first
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sdk.PlatformError, match="pip install triton"):
        entry.entry_for(cuda.VENDOR).emulate(GpuOptions())


@each_vendor
def test_memory_is_read_once_torchs_reserve_is_given_back(machine):
    gpu = machine.platform()
    machine.runtime.mem_get_info.return_value = (3, 8)
    machine.runtime.memory_reserved.return_value = 2
    assert gpu.memory() == sdk.Memory(free=3, total=8)
    gpu.close()
    assert machine.called() == ["empty_cache", "mem_get_info", "memory_reserved", "empty_cache"]
    machine.runtime.mem_get_info.assert_called_with(torch.device(gpu.device.type, 1))


@pytest.mark.parametrize("name", ["xpu"])
@pytest.mark.parametrize(("sub_group_sizes", "limit"), [([8, 16], 4094 << 20), ([16], None)])
def test_only_the_a_series_limits_an_allocation(machine, monkeypatch, sub_group_sizes, limit):
    from manyrail_platforms.gpu import platform

    monkeypatch.setattr(platform, "import_module", mock.MagicMock())  # the kernels
    monkeypatch.setattr(platform, "replace", mock.Mock())  # their table
    machine.runtime.get_device_properties.return_value.sub_group_sizes = sub_group_sizes
    capabilities = machine.entry.create(GpuOptions(table="pvc")).capabilities
    assert capabilities.limits == sdk.Limits(cache_bytes=limit, tensor_bytes=limit)
    assert capabilities.needs_warm_up


@pytest.mark.parametrize("name", ["xpu"])
def test_a_driver_that_calls_all_memory_free_is_not_believed(machine):
    machine.runtime.mem_get_info.return_value = (8, 8)
    machine.runtime.memory_reserved.return_value = 5
    assert machine.platform().memory() == sdk.Memory(free=3, total=8)


@each_vendor
def test_only_intels_driver_may_fail_to_tell_its_memory(machine):
    gpu = machine.platform()
    machine.runtime.mem_get_info.side_effect = RuntimeError("no answer")
    if machine.name == "xpu":
        assert gpu.memory() is None
    else:
        with pytest.raises(RuntimeError, match="no answer"):
            gpu.memory()


@each_vendor
def test_peak_bytes_counts_only_the_measured_work(machine):
    gpu = machine.platform()
    runtime = machine.runtime
    state = SimpleNamespace(used=100, reserved=160, peak=900)

    def work():
        state.reserved = max(state.reserved, state.used + 70)
        state.peak = max(state.peak, state.reserved)

    runtime.empty_cache.side_effect = lambda: setattr(state, "reserved", state.used)
    runtime.reset_peak_memory_stats.side_effect = lambda _: setattr(state, "peak", state.reserved)
    runtime.memory_reserved.side_effect = lambda _: state.reserved
    runtime.max_memory_reserved.side_effect = lambda _: state.peak
    assert gpu.peak_bytes(work) == 70


@each_vendor
def test_an_upload_is_one_pinned_copy_that_does_not_wait(machine, pinned, monkeypatch):
    gpu = machine.platform()
    copies = []

    def to(tensor, device, non_blocking):
        copies.append((tensor is pinned[0], device, non_blocking))
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "to", to)
    tensors = gpu.upload([np.arange(3), np.ones(1, np.float32)])
    assert [tensor.tolist() for tensor in tensors] == [[0, 1, 2], [1]]
    assert copies == [(True, gpu.device, True)]
    assert machine.calls.mock_calls == [mock.call.set_device(gpu.device)]


@each_vendor
def test_a_download_waits_only_when_asked_and_only_for_its_event(machine, pinned):
    wait = machine.platform().download([torch.arange(6)[::2], torch.ones(1, 2)])
    assert len(pinned) == 2
    assert machine.called() == ["Event", "Event().record"]
    assert [array.tolist() for array in wait()] == [[0, 2, 4], [[1, 1]]]
    assert machine.called()[2:] == ["Event().synchronize"]


def graph_class(machine):
    name = "XPUGraph" if machine.name == "xpu" else "CUDAGraph"
    if not hasattr(machine.runtime, name):
        pytest.skip(f"this torch has no {name}")
    return getattr(machine.runtime, name)


@each_vendor
def test_a_step_is_warmed_up_and_then_recorded_undisturbed(machine):
    graph = graph_class(machine).return_value
    seen = []
    capture = machine.platform().capture()
    recording = machine.runtime.graph.return_value

    def note(what):
        seen.append((what, gc.isenabled(), torch.is_inference_mode_enabled()))
        return len(seen)

    recording.__enter__ = lambda _: note("begin")
    recording.__exit__ = lambda *_: note("end") and None
    with torch.inference_mode():
        replay = capture(lambda: note("step"))
    assert seen == [
        ("step", True, True),
        ("begin", False, False),
        ("step", False, True),
        ("end", False, False),
    ]
    assert [replay(), replay(), graph.replay.call_count] == [3, 3, 2]
    assert gc.isenabled()


@each_vendor
def test_a_step_is_warmed_up_on_the_stream_that_captures_it(machine):
    graph_class(machine)
    gpu = machine.platform()
    runtime = machine.runtime
    gpu.capture()(machine.calls.step)
    runtime.Stream.assert_called_once_with(gpu.device)
    runtime.stream.assert_called_once_with(runtime.Stream.return_value)
    assert runtime.graph.call_args.kwargs["stream"] is runtime.Stream.return_value
    on_stream = ["synchronize", "stream", "stream().__enter__", "step", "stream().__exit__"]
    assert machine.called()[2:7] == on_stream


@pytest.fixture
def collectives(machine, monkeypatch):
    """A group on a real backend. That is gloo, so only the wait for its watchdog is faked."""
    group = sdk.RankGroup(
        rank=0,
        size=1,
        store=torch.distributed.HashStore(),
        address="127.0.0.1",
        one_machine=True,
        backend="nccl",
    )
    on_gloo = ReferenceCollectives(SimpleNamespace(device=CPU), replace(group, backend="gloo"))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with closing(Collectives(SimpleNamespace(fallback=lambda *_: on_gloo), group)) as opened:
        yield opened


@pytest.mark.parametrize(
    ("name", "blocking_wait", "waits"),
    [("rocm", "0", True), ("rocm", "1", False), ("cuda", "0", False)],
)
def test_hip_captures_only_once_the_watchdog_has_nothing_to_poll(
    machine, collectives, monkeypatch, blocking_wait, waits
):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", blocking_wait)
    monkeypatch.setattr(collectives, "wait_for_watchdog", machine.calls.wait)
    capture = machine.platform().capture()
    capture(machine.calls.step)
    order = [call for call in machine.called() if call in ("step", "wait", "graph")]
    assert order == (["step", "wait", "graph", "step"] if waits else ["step", "graph", "step"])
    collectives.close()
    capture(machine.calls.step)
    assert machine.called().count("wait") == waits


@pytest.mark.parametrize("name", ["rocm"])
def test_the_wait_for_the_watchdog_reaches_the_groups_own_backend(collectives):
    with pytest.raises(RuntimeError, match="supports waitForPendingWorks, but got gloo"):
        collectives.wait_for_watchdog()


@each_vendor
def test_a_kernel_cache_that_cannot_be_written_is_overlaid(machine, tmp_path, monkeypatch, caplog):
    folder = tmp_path / "kernels"
    machine.platform()
    assert (os.environ["TRITON_CACHE_DIR"], list(folder.iterdir())) == (str(folder), [])
    assert not caplog.text

    (folder / "compiled").write_text("before")
    read_only = OSError(errno.EROFS, "Read-only file system")  # permissions would not stop root
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=read_only))
    machine.platform()
    overlay = Path(os.environ["TRITON_CACHE_DIR"])
    assert overlay != folder
    assert (overlay / "compiled").read_text() == "before"
    assert (
        f"{folder} cannot be written (Read-only file system); set TRITON_CACHE_DIR" in caplog.text
    )


@pytest.mark.parametrize("name", ["cuda"])
def test_a_user_without_a_home_gets_a_kernel_cache(machine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.delenv("TRITON_HOME", raising=False)
    monkeypatch.delenv("TRITON_CACHE_DIR")
    machine.platform()
    assert Path(os.environ["TRITON_CACHE_DIR"]).is_dir()


@each_vendor
def test_graphs_share_a_pool_that_outlives_their_replays(machine):
    class Graph:
        def __init__(self):
            made.append(weakref.ref(self))

    made = []
    graph_class(machine).side_effect = Graph
    capture = machine.platform().capture()
    capture(int), capture(int)
    pools = {call.kwargs["pool"] for call in machine.runtime.graph.call_args_list}
    assert pools == {machine.runtime.graph_pool_handle.return_value}
    assert machine.called().count("graph_pool_handle") == 1
    machine.calls.mock_calls.clear()  # or the mocks would keep the graphs alive
    machine.calls.method_calls.clear()
    machine.runtime.graph.reset_mock()
    gc.collect()
    assert made[0]() is not None


@pytest.mark.parametrize("name", ["xpu"])
def test_a_torch_without_graphs_runs_eagerly(machine, monkeypatch):
    monkeypatch.delattr(machine.runtime, "XPUGraph", raising=False)
    assert machine.platform().capture() is None


@given(
    st.lists(
        numpy_st.arrays(
            st.sampled_from(["bool", "uint8", "int32", "uint32", "int64", "float32", "float64"]),
            numpy_st.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
        ),
        max_size=5,
    ),
    st.sampled_from([np.asarray, np.transpose, np.flip]),
)
def test_packed_arrays_arrive_whole_aligned_and_apart(arrays, lay_out):
    arrays = [np.asarray(lay_out(array)) for array in arrays]
    tensors = upload_packed(arrays, CPU, pinned=False)
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        assert tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0
        assert not np.shares_memory(tensor.numpy(), array)
        tensor.fill_(1)  # must not reach the next


def test_only_the_cuda_extra_adds_triton():
    package = metadata.metadata("manyrail")
    requirements = [Requirement(line) for line in package.get_all("Requires-Dist")]

    def added_by(extra):
        return {
            requirement.name
            for requirement in requirements
            if not requirement.marker or requirement.marker.evaluate({"extra": extra})
        }

    assert {"cuda", "rocm", "xpu"} <= set(package.get_all("Provides-Extra"))
    assert not any("triton" in name for name in added_by(""))
    assert added_by("cuda") == added_by("") | {"triton"}
    assert added_by("rocm") == added_by("xpu") == added_by("")
