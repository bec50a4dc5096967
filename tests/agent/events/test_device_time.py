import pytest
import torch
from counts import sample
from processes import OBSRT, script, succeed

from obsrt.record.keys import OpKey


def samples(session):
    return sum(row.count for row in session.snapshot().device_durations.values())


def negate(x, times):
    for _ in range(times):
        x.neg()


def test_every_op_on_a_gpu_can_be_sampled_and_none_on_the_cpu(watch, gpu):
    x = torch.ones(2, device=gpu)
    with watch(device_time_every=1) as session:
        negate(x, 5)
        negate(torch.ones(2), 5)
        torch.cuda.synchronize()
    assert list(session.snapshot().device_durations) == [OpKey("aten::neg", gpu)]
    assert sample(session.scrape(), "obsrt_op_device_duration_seconds_count") == 5


def test_about_one_op_in_n_is_sampled(watch, gpu):
    x = torch.ones(2, device=gpu)
    with watch(device_time_every=10) as session:
        negate(x, 500)
        torch.cuda.synchronize()
    assert 35 < samples(session) < 70


def test_it_can_be_turned_off(watch, gpu):
    with watch(device_time_every="off") as session:
        negate(torch.ones(2, device=gpu), 50)
    assert sample(session.scrape(), "obsrt_op_device_duration_seconds_count") is None


def test_a_sample_is_read_later_and_never_waited_for(watch, gpu, probe):
    @torch.library.custom_op(f"timed_{probe}::spin", mutates_args=())
    def spin(x: torch.Tensor) -> torch.Tensor:
        torch.cuda._sleep(2_000_000_000)
        return x.clone()

    x = torch.ones(2, device=gpu)
    with watch(device_time_every=1) as session:
        spin(x)
        assert samples(session) == 0 and not torch.cuda.current_stream().query()
        assert session.snapshot().syncs == {}
        torch.cuda.synchronize()
    key = OpKey(f"timed_{probe}::spin", gpu)
    assert session.snapshot().device_durations[key].seconds > session.snapshot().ops[key].seconds


def test_nothing_is_recorded_while_a_graph_is_captured(watch, gpu, kind, monkeypatch):
    x = torch.ones(2, device=gpu)
    if kind == "cuda":
        graph = torch.cuda.CUDAGraph()
        with watch(device_time_every=1) as session:
            capture = torch.cuda.graph(graph)
            with capture:
                before = samples(session)
                doubled = x * 2
                assert samples(session) == before
        graph.replay()
        assert doubled.tolist() == [2, 2]
        assert OpKey("aten::mul", gpu) not in session.snapshot().device_durations
        return
    for name in ("capture_begin", "capture_end"):  # simulated GPUs cannot capture
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, lambda graph: None)
    with watch(device_time_every=1) as session:
        torch.cuda.CUDAGraph.capture_begin(None)
        negate(x, 3)
        torch.cuda.CUDAGraph.capture_end(None)
        negate(x, 2)
    assert samples(session) == 2


CAPTURED_BY_CPP = """
    import ctypes, sys, threading, time, torch

    runtime, stream = ctypes.CDLL(torch._C.__file__), torch.cuda.Stream()
    x, event, handle = torch.ones(2, device="cuda"), torch.cuda.Event(), stream.cuda_stream
    torch.cuda._sleep(6_000_000_000)
    x.neg(), event.record()
    assert runtime.cudaStreamBeginCapture(ctypes.c_void_p(handle), 0) == 0
    if sys.argv[1:]:
        threading.Thread(target=event.query).start()
    time.sleep(2.5)
    print(runtime.cudaStreamEndCapture(ctypes.c_void_p(handle), ctypes.byref(ctypes.c_void_p())))
"""


def test_reading_samples_breaks_no_capture_that_cpp_began(tmp_path, kind, gpu):
    if kind != "cuda":
        pytest.skip("needs a GPU")
    command = *OBSRT, "run", "--port=0", "--device-time-every=1", script(tmp_path, CAPTURED_BY_CPP)
    assert succeed(*command).stdout == "0\n"
    assert succeed(*command, "with a query of the program's own").stdout != "0\n"


def test_watching_creates_no_cuda_context(tmp_path, kind, gpu):
    if kind != "cuda":
        pytest.skip("needs a GPU")
    source = """
        import torch, obsrt
        torch.ones(2).neg()
        obsrt.current_session().scrape()
        assert not torch.cuda.is_initialized()
        last = torch.cuda.device_count() - 1
        torch.cuda.init()
        obsrt.current_session().scrape()
        assert not torch._C._cuda_hasPrimaryContext(last)
        torch.ones(2, device=last).neg().neg().cpu()
        obsrt.current_session().scrape()
        assert not any(map(torch._C._cuda_hasPrimaryContext, range(last)))
    """
    result = succeed(*OBSRT, "run", "--port=0", "--device-time-every=1", script(tmp_path, source))
    assert "cuda:" in result.stderr
