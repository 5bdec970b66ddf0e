"""When programs run, and when they compile."""

import threading

import pytest
import torch
from support import assert_same_as_cpu, compiles, executions, run_python, samples

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met


@pytest.fixture
def x(device):
    return torch.tensor([1.0, 2.0, 3.0]).to(device)


def test_nothing_runs_before_the_step_ends(x):
    y = (x * 2 + 1).sin()
    assert executions() == 0
    torch_xla.sync()
    assert executions() == 1
    torch.testing.assert_close(y.cpu(), torch.tensor([3.0, 5.0, 7.0]).sin())
    assert executions() == 1


def test_a_read_runs_all_pending_work_once(x):
    double, square = x * 2, x * x
    assert double.tolist() == [2, 4, 6]
    assert square.tolist() == [1, 4, 9]
    assert executions() == 1


def test_work_that_nobody_holds_never_runs(x):
    (x * 2).exp()
    torch_xla.sync()
    assert executions() == 0


def test_reading_a_view_of_a_finished_tensor_runs_nothing(device):
    matrix = torch.arange(6.0).view(2, 3).to(device)
    assert matrix.t()[1:].tolist() == [[1, 4], [2, 5]]
    assert matrix[1, 2].item() == 5
    assert executions() == 0


def test_python_numbers_change_without_a_compile(x):
    (x * 0.5 + 3).cpu()
    met.clear_all()
    for factor in (0.0, 1.0, 3.0, -1e-30):
        result = (x * factor + 3).cpu()
        assert torch.equal(result, torch.tensor([1.0, 2.0, 3.0]) * factor + 3)
    assert (compiles(), met.counter_value("CachedCompile"), samples("TransferToDeviceTime")) == (0, 4, 0)


def test_a_condition_on_constants_splits_a_step_only_the_first_time(x):
    def all_below(limit):
        return bool((torch.arange(5, device="xla") < limit).all())

    assert [all_below(limit) for limit in (4, 5, 4, 5)] == [False, True, False, True]
    assert (executions(), met.counter_value("KnownCondition")) == (2, 2)


def test_a_condition_on_data_is_computed_each_time(device):
    x = torch.zeros(3, device=device)
    answers = []
    for _ in range(3):
        x += 1
        answers.append(bool((x < 2.5).all()))
    assert answers == [True, True, False]


def test_an_update_in_place_reuses_the_buffer():
    run_python("""
        import torch, torch_xla, torch_xla.core.xla_model as xm

        def resident_bytes():
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        size = 200_000_000
        x = torch.ones(size // 4, device="xla")
        torch_xla.sync(wait=True)
        before = resident_bytes()
        x += 1
        torch_xla.sync(wait=True)
        assert resident_bytes() - before < size / 2
        assert x[-1].item() == 2
    """)


def test_a_buffer_that_another_tensor_needs_is_not_donated(x):
    snapshot = x.clone()
    x += 1
    torch_xla.sync()
    assert (snapshot.tolist(), x.tolist()) == ([1, 2, 3], [2, 3, 4])


@pytest.mark.slow
def test_the_cache_forgets_its_least_recently_used_program():
    run_python(
        """
        import torch, torch_xla, torch_xla.debug.metrics as met

        for size in (1, 2, 1, 3, 1, 2):
            assert torch.ones(size, device="xla").sum().item() == size
        assert (met.counter_value("UncachedCompile"), met.counter_value("CachedCompile")) == (4, 2)
        assert torch_xla.runtime.get_num_cached_compilation_graph() == 2
        """,
        XLA_COMPILATION_CACHE_SIZE="2",
        LAZULI_COMPILE="always",
    )


def test_a_very_long_chain_is_freed_without_recursion(x):
    for _ in range(100_000):
        x = x + x
    del x
    torch_xla.sync()
    assert executions() == 0


def test_a_very_long_chain_runs_in_pieces_that_share_a_program(device):
    def chain(x):
        for _ in range(100_000):
            x = -x
        return x

    assert_same_as_cpu(chain, torch.arange(3.0))
    assert executions() > compiles() > 0


def test_compile_makes_each_call_one_program(x):
    double = torch_xla.compile(lambda tensor: tensor * 2)
    earlier = x + 1
    result = double(earlier)
    assert executions() == 2
    assert result.tolist() == [4, 6, 8]
    assert executions() == 2


def test_step_is_a_context_manager_and_a_decorator_and_nests(x):
    @torch_xla.step()
    def increment():
        x.add_(1)

    increment()
    assert executions() == 1
    with torch_xla.step():
        increment()
        increment()
    assert executions() == 2
    assert x.tolist() == [4, 5, 6]


def test_a_step_ends_even_if_its_body_raises(x):
    with pytest.raises(KeyError), torch_xla.step():
        x += 1
        raise KeyError
    assert executions() == 1


def test_full_graph_refuses_a_read_and_loses_nothing(x):
    with pytest.raises(RuntimeError, match=r"update was compiled with full_graph=True"):  # noqa: SIM117
        with torch_xla.compile(full_graph=True, name="update"):
            x += 1
            x.cpu()
    assert x.tolist() == [2, 3, 4]


def test_max_different_graphs_counts_programs_and_not_calls(device):
    square = torch_xla.compile(lambda tensor: tensor * tensor, max_different_graphs=2)
    inputs = [torch.ones(size).to(device) for size in (1, 2, 3)]
    for tensor in inputs[:2] * 2:
        square(tensor)
    with pytest.raises(RuntimeError, match="more than max_different_graphs=2"):
        square(inputs[2])


def test_compile_options_apply_to_their_step_alone(x):
    x.cosh().cpu()
    met.clear_all()
    torch_xla.compile(torch.cosh, custom_compile_options={"xla_cpu_prefer_vector_width": 128})(x)
    assert compiles() == 1
    x.cosh().cpu()
    assert compiles() == 1


def test_an_unknown_compile_option_is_refused(x):
    with pytest.raises(ValueError, match="xla_no_such_flag"):
        torch_xla.set_custom_compile_options({"xla_no_such_flag": True})
    assert (x + 1).tolist() == [2, 3, 4]


def test_step_closures_run_in_order_after_the_launch(x):
    seen = []
    xm.add_step_closure(lambda tensor: seen.append(tensor.tolist()), (x + 1,))
    xm.add_step_closure(lambda tensor: seen.append(tensor.tolist()), (x + 2,))
    assert seen == []
    xm.mark_step()
    assert seen == [[2, 3, 4], [3, 4, 5]]
    assert executions() == 1


def test_a_background_closures_error_reaches_a_later_step():
    done = threading.Event()
    xm.add_step_closure(lambda: 1 / 0, run_async=True)
    xm.add_step_closure(done.set, run_async=True)
    with pytest.raises(ZeroDivisionError):
        torch_xla.sync()
        done.wait()
        torch_xla.sync()


def test_a_step_that_donates_returns_before_its_program_ends():
    def step(x):
        for _ in range(6):
            x.copy_((x @ x).relu())
        torch_xla.sync()

    x = torch.eye(1500).to("xla")
    step(x)
    xm.wait_device_ops()
    met.clear_all()
    step(x)
    # A run's time is filled in when it ends.
    assert met.metric_data("ExecuteTime")[:2] == (1, 0)
