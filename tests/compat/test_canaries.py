"""Each private name of another library still does what Stoker counts on, and has its fallback."""

import ast
import importlib.util
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import toys
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import SumMetric

import stoker
from stoker import _compat
from stoker._compat import compiler, dispatch, frames, loaders, metrics, modules, optim, tensors

SOURCE = Path(stoker.__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
NAMES = sorted(
    name
    for file in (SOURCE / "_compat").glob("*.py")
    for name in re.findall(r'(?:find|require)\("([\w.]+:\w+)"\)', file.read_text())
    if name != "torch.compiler:_compile_session_context"  # Torch 2.11 has its fallback instead.
)


@pytest.fixture(params=["private", "fallback"])
def either_way(request, monkeypatch):
    if request.param == "fallback":
        for module in (tensors, modules, loaders):
            monkeypatch.setattr(module, "find", lambda name: None)


@pytest.mark.parametrize(
    "name", [*NAMES, *(f"torch:_foreach_{op}_" for op in ("copy", "mul", "div", "lerp"))]
)
def test_the_name_exists(name):
    assert _compat.find(name) is not None


def test_traced_code_is_told_that_it_is_being_compiled():
    told = []
    compiler.trace(lambda x: told.append(torch.compiler.is_compiling()) or x + 1, [torch.ones(1)])
    assert (told, torch.compiler.is_compiling()) == ([True], False)


def test_a_name_that_is_gone_is_explained():
    with pytest.raises(stoker.StokerError, match="needs torch._C._gone.*Upgrade Stoker"):
        _compat.require("torch._C:_gone")


def test_importing_looks_up_no_private_name():
    code = "import stoker, stoker._compat as c; stoker.fit; assert not c.find.cache_info().misses"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_other_folder_names_one():
    """Ruff sees `x._y`, but not imports or `getattr` with a string."""
    found = []
    for file in set(SOURCE.rglob("*.py")) - set((SOURCE / "_compat").glob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            names = []
            if isinstance(node, ast.Import | ast.ImportFrom):
                paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                names = [path for path in paths if not path.lstrip(".").startswith("stoker")]
            elif isinstance(node, ast.Call) and re.match(r"\w+attr\((?!self,)", ast.unparse(node)):
                names = [f".{arg.value}" for arg in node.args[1:2] if hasattr(arg, "value")]
            found += [(file.name, n) for n in names if re.search(r"\._(?!_|fields)", n)]
    assert found == []


def test_the_compilers_frames_are_known():
    stacks = []

    def backend(graph, inputs):
        stacks.append([frame for frame, _ in frames.frames_of(threading.get_ident())])
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert any(map(frames.is_compiling_or_debugging, stacks[0]))
    assert all(map(importlib.util.find_spec, frames.COMPILER_MODULES))


def test_operations_on_many_tensors(either_way):
    values = [torch.tensor([3.0, 4.0]), torch.tensor([2.0])]
    assert [norm.item() for norm in tensors.each_norm(values)] == [5, 2]
    tensors.each_in_place("mul_", values, torch.tensor(4.0))
    tensors.each_in_place("div_", values, torch.tensor(2.0))
    tensors.each_in_place("lerp_", values, [torch.zeros(2), torch.zeros(1)], 0.25)
    assert [value.tolist() for value in values] == [[4.5, 6], [3]]
    tensors.each_in_place("copy_", values, [torch.ones(2), torch.zeros(1)])
    assert [value.tolist() for value in values] == [[1, 1], [0]]


def test_broadcast(either_way):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        tensors.broadcast_tensors([transposed := torch.arange(6.0).reshape(2, 3).t()])
    finally:
        torch.distributed.destroy_process_group()
    assert transposed.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_hidden_parts_of_tensors():
    before = tensors.write_count(tensor := torch.zeros(2))
    assert tensors.write_count(tensor.add_(1)) != before
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in tensors.sparse_parts(sparse)] == [[[1, 1]], [2, 3]]
    assert callable(torch.mps._get_default_mps_generator)
    assert (
        "_fsdp_flattened"
        in Path(torch.__file__)
        .with_name("distributed")
        .joinpath("fsdp/_common_utils.py")
        .read_text()
    )


def test_operators_are_seen_forward_and_backward():
    seen, weight = [], torch.ones(2, requires_grad=True)

    def handler(operator, args, kwargs):
        node = dispatch.running_node()
        number = dispatch.node_number(node)
        seen.append((operator, node is not None, dispatch.backward_pass_id() >= 0, number))
        return operator(*args, **kwargs)

    with dispatch.intercepting_operators(handler):
        weight.sin().sum().backward()
    numbers = {operator: rest for operator, *rest in seen}
    forward, backward = (numbers[op.default] for op in (torch.ops.aten.sin, torch.ops.aten.cos))
    assert (forward[:2], backward[:2], forward[2]) == ([False, False], [True, True], backward[2])


def test_interception_can_be_paused():
    seen, values = [], torch.ones(2)

    def handler(operator, args, kwargs):
        seen.append(operator)
        return operator(*args, **kwargs)

    with dispatch.intercepting_operators(handler):
        with dispatch.without_interception():
            values.sin()
        values.cos()
    assert seen == [torch.ops.aten.cos.default]


def test_schemas_tell_writes_and_views():
    aten = torch.ops.aten
    assert dispatch.written_arguments(aten.add_.Tensor) == [(0, "self")]
    assert [name for _, name in dispatch.written_arguments(aten.native_batch_norm.default)] == [
        "running_mean",
        "running_var",
    ]
    assert dispatch.allocates_results(aten.add.Tensor)
    assert not dispatch.allocates_results(aten.view.default)


def test_forcing_eager_compiles_nothing():
    graphs = []
    compiled = torch.compile(
        lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    with dispatch.forcing_eager():
        compiled(torch.ones(1))
    assert graphs == []


def test_kinds_of_module(either_way):
    layers = [nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1), nn.MSELoss()]
    tests = [modules.is_batch_norm, modules.is_convolution, modules.is_loss_module]
    assert [[test(layer) for layer in layers] for test in tests] == torch.eye(3).bool().tolist()


def test_a_modules_tables_are_live():
    module = nn.BatchNorm1d(1)
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    modules.child_table(module)["train"] = child = nn.ReLU()
    modules.buffer_table(module)["running_mean"] = mean = torch.ones(1)
    assert (list(module.children()), module.running_mean) == ([child], mean)
    assert list(modules.parameter_table(module)) == ["weight", "bias"]
    assert [modules.is_persistent_buffer(module, n) for n in ("running_var", "cache")] == [1, 0]
    modules.copy_versions(module.state_dict(), copy := type("State", (dict,), {})())
    assert copy._metadata[""]["version"] == 2


def test_hooks_outside_a_modules_dict():
    weight = nn.Parameter(torch.ones(1))
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(repr)
    tables = tensors.hook_tables(weight).values()
    assert [[*table.values()] for table in tables] == [[print], [repr]]
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert any(print in table.values() for table in modules.global_hook_tables())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_modules_attributes():
    table = modules.ScriptAttributes(scripted := toys.scripted(nn.Dropout()))
    table["training"] = False
    assert dict(table.items())["training"] is scripted.training is False


def test_compiled_functions_and_the_compilers_modules():
    functions = [torch.compile(lambda: 0), torch.compiler.disable(lambda: 0), lambda: 0]
    assert list(map(dispatch.is_compiled_function, functions)) == [True, False, False]
    assert all(_compat.find(name) for name in dispatch.COMPILER_MODULES if name != "triton")


def test_compiled_modules_and_the_path_of_a_call():
    plain, in_place, calls = nn.ReLU(), nn.ReLU(), []
    in_place.compile(backend="eager")
    wrapper = torch.compile(nn.ReLU(), backend="eager")
    assert [modules.is_compiled(module) for module in (plain, in_place, wrapper)] == [0, 1, 1]
    assert list(dict(wrapper.named_children())) == [_compat.COMPILED_CHILD]
    with modules.before_each_call(plain, lambda args, _: calls.append(args[0].item())):
        plain(torch.tensor(1.0))
        modules.call_uncompiled(plain, torch.tensor(2.0))
    plain(torch.tensor(3.0))
    assert calls == [1]


def test_a_step_without_hooks_skips_the_wrapper():
    frames, weight = [], torch.ones(1, requires_grad=True)

    class Own(torch.optim.SGD):
        def step(self):
            frames.append(sys._getframe(1).f_code.co_name)

    optim.take_step(Own([weight]))
    assert frames == ["take_step"]


def test_schedulers():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    both = lr_scheduler.SequentialLR(optimizer, parts, [3])
    assert optim.phases_of(both) == [(0, parts[0]), (3, parts[1])]
    assert optim.inner_states(both.state_dict())[1]["gamma"] == 0.5
    parts[1].last_epoch = 2
    assert optim.closed_form(parts[1])() == [0.25]
    cycle = lr_scheduler.OneCycleLR(optimizer, 1.0, 9)
    assert set(optim.PRIVATE_SETTINGS) < {*both.state_dict(), *cycle.state_dict()}


@pytest.mark.parametrize("size", [None, 2])
def test_fetching_gives_the_loaders_batch(either_way, size):
    loader = DataLoader(toys.dataset(), size)
    found = loaders.fetch_batch(
        loader.dataset, loader.collate_fn, bool(size), [0, 1] if size else 0
    )
    torch.testing.assert_close(found, next(iter(loader)), rtol=0, atol=0)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def test_a_loaders_iterator():
    assert [loaders.iterates_as_usual(kind) for kind in (DataLoader, StatefulDataLoader)] == [1, 0]
    iterator = iter(DataLoader(Numbers(), 2))
    assert [loaders.has_read_to_the_end(iterator) for _ in iterator] == [False, True]


def mark_fetchers(_):
    def create(usual, *arguments):
        fetcher = usual(*arguments)
        fetcher.fetch = lambda _: torch.get_default_dtype()
        return fetcher

    loaders.wrap_new_fetchers(create)


def test_workers():
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Numbers(), num_workers=1, worker_init_fn=mark_fetchers, **options)
    with loaders.after_worker_signal_setup(lambda: torch.set_default_dtype(torch.float64)):
        iterator = iter(loader)
    assert next(iterator) == torch.float64
    assert loaders.persistent_iterator(loader) is iterator
    assert loaders.shut_down_workers(loader, iterator)
    assert [worker.is_alive() for worker in iterator._workers] == [False]
    assert loaders.persistent_iterator(loader) is None


def test_torchdata():
    loader = StatefulDataLoader(Numbers(), 2, num_workers=1, multiprocessing_context="fork")
    assert loaders.as_unfinished(loader.state_dict(), catch_up=False) is None
    assert loaders.began_for_state_dict(loader)
    iterator = iter(loader)
    assert [loaders.last_worker(iterator) for _ in iterator] == [(0, True)] * 2
    state = loader.state_dict()
    assert loaders.ended_workers(state) == [0]
    assert loaders.as_unfinished(state, catch_up=False).keys() == state.keys()
    assert "_steps_since_snapshot" in state


def test_torchmetrics():
    first, second = SumMetric(), SumMetric()
    first.update(1.0), second.update(2.0)
    assert metrics.torchmetrics_in(nn.ModuleList([first, nn.ReLU()])) == [first]
    metrics.merge_metric_states(first, [first.metric_state, second.metric_state])
    with metrics.without_metric_sync([first]):
        assert (first.compute(), first._to_sync) == (3, False)
    assert first._to_sync
