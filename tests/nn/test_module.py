import copy
import gc
import pickle
import weakref

import pytest
import torch

import braidflow as flow
from tests.nn.pairs import assert_same_error, assert_same_story, build, values
from tests.support import assert_matches


def network(library):
    nn = library.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(library.ones(2))
            self.first = nn.Linear(2, 2)
            self.body = nn.Sequential(self.first, nn.BatchNorm1d(2), nn.Conv2d(2, 2, 2))
            self.tied = self.scale
            self.steps = nn.Buffer(library.zeros(1).long())
            self.register_buffer("cache", library.zeros(3), persistent=False)
            self.register_parameter("absent", None)
            self.add_module("nothing", None)
            self._store = self._release = "the subclass's own"

        def extra_repr(self):
            return "one\ntwo"

    return Network()


def names(pairs):
    return [name for name, _ in pairs]


def listing(module):
    return [
        names(getattr(module, f"named_{kind}")(**options))
        for kind in ("parameters", "buffers", "modules")
        for options in ({}, {"prefix": "p", "remove_duplicate": False})
    ] + [names(module.named_children()), names(module.named_parameters(recurse=False)), list(module.state_dict())]


@pytest.mark.parametrize(
    "change",
    [
        "pass",
        "m.scale = None",
        "m.scale = nn.Parameter(t([1.0]))",
        "m.first = nn.Parameter(t([1.0]))",
        "m.cache = t([1.0])",
        "m.cache = nn.ReLU()",
        "m.steps = nn.Buffer(t([1.0]), persistent=False)",
        "m.register_buffer('cache', t([1.0]))",
        "m.plain = 1; m.plain = nn.Linear(1, 1); assert m.plain != 1",
        "m.plain = t([1.0])",
        "del m.scale, m.cache, m.first, m._store",
        "m._parameters['direct'] = nn.Parameter(t([1.0])); m.direct",
        "m.set_submodule('body.1', nn.ReLU()); m.set_submodule('body.extra', nn.Linear(1, 1))",
        "assert m.get_parameter('body.0.bias') is m.first.bias and m.get_buffer('steps') is m.steps",
        "assert m.get_submodule('') is m and {'scale', 'steps', 'body', 'train'} <= set(dir(m))",
    ],
)
def test_members_are_listed_and_printed_as_in_pytorch(change):
    def story(library):
        module = network(library)
        exec(change, {"m": module, "nn": library.nn, "t": library.tensor})
        return listing(module), repr(module)

    assert_same_story(story)


@pytest.mark.parametrize(
    "mistake",
    """m.missing; m(); m.scale = t([1.0]); m.first = 3; m.steps = 3; m.register_buffer('a.b', None); m.train('yes')
    m.register_buffer('first', None); m.register_parameter('', None); m.register_parameter('x', t([1.0]))
    m.add_module(3, None); m.add_module('train', None); m.add_module('x', 3); m.get_submodule('body.7')
    m.get_submodule('scale'); m.get_parameter('steps'); m.get_buffer('scale'); m.set_submodule('x', m, strict=True)
    m.set_submodule('', m); m.to(t([1])); m.to('meta').to('cpu'); del m.missing; nn.Module(1); nn.Parameter(t([1]))
    nn.Module.__new__(nn.Module).x = m; m.load_state_dict([])""".replace("\n    ", "; ").split("; "),
)
def test_mistakes_raise_as_in_pytorch(mistake):
    assert_same_error(lambda library: exec(mistake, {"m": network(library), "nn": library.nn, "t": library.tensor}))


@pytest.mark.parametrize(
    "conversion",
    "double() half() bfloat16() half().float() cpu() to(library.float64) to('cpu',library.float16) "
    "to(library.ones(1).double()) type(library.float64) to(memory_format=library.channels_last)".split(),
)
def test_conversions_keep_parameters_and_convert_gradients(conversion):
    def story(library):
        module = network(library)
        before = list(module.parameters())
        for parameter in before:
            parameter.grad = library.ones_like(parameter)
        assert eval(f"module.{conversion}") is module
        assert all(one is other for one, other in zip(before, module.parameters(), strict=True))
        module.scale.sum().backward()
        tensors = [*before, *module.buffers(), *(parameter.grad for parameter in before)]
        return [(str(each.dtype).split(".")[1], each.stride()) for each in tensors], module.scale.grad

    assert_same_story(story)


def test_a_meta_module_can_be_given_memory():
    layer = flow.nn.Linear(2, 3, device="meta")
    assert layer(flow.ones(4, 2, device="meta")).shape == (4, 3)
    layer.to_empty(device="cpu").reset_parameters()
    layer(flow.ones(4, 2)).sum().backward()
    assert layer.bias.grad.tolist() == [4, 4, 4]


def test_modes_and_gradients_reach_the_whole_tree():
    def story(library):
        module, visited = network(library), []
        module.eval().body[1].train()
        module.apply(lambda each: visited.append((type(each).__name__, each.training)))
        module.body.requires_grad_(False)
        module.scale.sum().backward()
        module.zero_grad(set_to_none=False)
        zeroed = module.scale.grad
        module.zero_grad()
        return visited, zeroed, [(each.requires_grad, each.grad) for each in module.parameters()]

    assert_same_story(story)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_independent_and_keep_ties(duplicate):
    original = build(flow, "Sequential(Linear(2, 2), Linear(2, 2), BatchNorm1d(2))")
    original[1].weight = original[0].weight
    original[0].bias.requires_grad_(False)
    copied = duplicate(original)
    assert copied[1].weight is copied[0].weight and type(copied[0].weight) is flow.nn.Parameter
    assert copied[0].weight.tolist() == original[0].weight.tolist() and not copied[0].bias.requires_grad
    flow.nn.init.zeros_(copied[0].weight)
    copied(flow.ones(3, 2))
    assert original[0].weight.tolist() != copied[0].weight.tolist() and original[2].num_batches_tracked.item() == 0


def test_parameter_and_buffer_behave_as_in_pytorch():
    def story(library):
        nn, data = library.nn, library.ones(2)
        parameter = nn.Parameter(data)
        data.add_(1)
        kinds = [
            isinstance(each, kind)
            for each in (parameter, parameter * 2, data, nn.Buffer(data))
            for kind in (nn.Parameter, nn.Buffer)
        ]
        return repr(parameter), repr(nn.Parameter(data, False)), nn.Parameter(), kinds

    assert_same_story(story)


def test_further_base_classes_can_be_initialised():
    class Named:
        def __init__(self, name):
            self.name = name

    class Both(flow.nn.Module, Named):
        call_super_init = True

    assert Both("layer").name == "layer"


def test_a_used_module_is_freed_without_the_collector():
    gc.disable()
    try:
        layer = flow.nn.Linear(2, 2)
        layer.register_full_backward_hook(lambda *arguments: None)
        layer.load_state_dict(layer.state_dict())
        layer(flow.ones(1, 2, requires_grad=True)).sum().backward()
        weight = weakref.ref(layer.weight)
        del layer
        assert weight() is None
    finally:
        gc.enable()


def test_prefixes_are_removed_as_in_pytorch():
    def story(library):
        state = build(library, "ModuleDict({'module': BatchNorm1d(1), 'modules2': PReLU()})").state_dict()
        library.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
        return sorted(state), state._metadata[""]

    assert story(flow) == story(torch)


def test_a_whole_module_saved_by_pytorch_runs(tmp_path):
    source = (
        "Sequential(Conv2d(2,4,3,padding=1,padding_mode='reflect'), BatchNorm2d(4), ReLU6(), MaxPool2d(2), Flatten())"
    )
    theirs, images = build(torch, source).double(), values(2, 2, 4, 4)
    torch.save(theirs, tmp_path / "model.pt")
    ours = flow.load(tmp_path / "model.pt", weights_only=False)
    assert repr(ours) == repr(theirs)
    assert_matches(ours(flow.tensor(images)), theirs(torch.tensor(images)))


def test_hooks_in_pytorchs_state_keep_their_options():
    theirs, ours = torch.nn.Identity(), flow.nn.Identity.__new__(flow.nn.Identity)
    theirs.register_forward_pre_hook(lambda module, args: args[0] + 1)
    theirs.register_forward_hook(lambda module, args, kwargs, output: output * 3, with_kwargs=True)
    ours.__setstate__(vars(theirs))
    assert ours(1) == theirs(1) == 6


def test_share_memory_reaches_every_tensor():
    module = build(flow, "Sequential(Linear(2, 2), BatchNorm1d(2))").share_memory()
    assert all(tensor.is_shared() for tensor in module.state_dict().values())
