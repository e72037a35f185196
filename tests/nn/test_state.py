import copy

import pytest
import torch

import braidflow as flow
from braidflow import nn
from tests.nn.pairs import assert_same_story, build

SOURCE = "Sequential(Linear(2, 3), BatchNorm1d(3), Linear(3, 1))"


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = [0]

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts[:] = state


def snapshot(module):
    return {key: value.tolist() if flow.is_tensor(value) else list(value) for key, value in module.state_dict().items()}


def shifted(module):
    state = copy.deepcopy(module.state_dict())
    state.update({key: value + 1 if flow.is_tensor(value) else [7] for key, value in state.items()})
    return state


def test_state_dict_shares_memory_and_carries_versions():
    module = build(flow, SOURCE)
    state = module.state_dict()
    assert state._metadata == build(torch, SOURCE).state_dict()._metadata
    assert not state["0.bias"].requires_grad and module.state_dict(keep_vars=True)["0.bias"] is module[0].bias
    state["0.bias"].fill_(5)
    assert module[0].bias.tolist() == [5, 5, 5]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_failed_load_lists_every_problem_and_changes_nothing(assign, hooked):
    module = build(flow, SOURCE).insert(0, Counter())
    if hooked:
        module[2].register_load_state_dict_post_hook(lambda module, keys: None)
    before, parameters, state = snapshot(module), list(module.parameters()), shifted(module)
    del state["2.running_var"]
    state.update({"3.weight": flow.ones(2, 2), "3.bias": "text", "9.bias": flow.ones(1)})
    with pytest.raises(RuntimeError) as error:
        module.load_state_dict(state, assign=assign)
    assert all(part in str(error.value) for part in ("2.running_var", "3.weight", "[2, 2]", "3.bias", "9.bias"))
    assert snapshot(module) == before
    assert all(one is other for one, other in zip(parameters, module.parameters()))


def test_a_meta_checkpoint_is_refused_before_any_write():
    module = build(flow, SOURCE)
    before, state = snapshot(module), shifted(module)
    state["2.bias"] = state["2.bias"].to("meta")
    with pytest.raises(RuntimeError, match="meta"):
        module.load_state_dict(state)
    assert snapshot(module) == before


def test_a_lenient_load_reports_keys_as_in_pytorch():
    def story(library):
        module = build(library, SOURCE)
        state = {"0.bias": library.ones(3).double(), "1.num_batches_tracked": library.tensor([4])}
        state.update(dict.fromkeys(["0.gamma", "0.weight.x", "7.bias", "top", "0"], library.ones(1)))
        result = module.load_state_dict(state, strict=False)
        return (
            repr(result),
            module[0].bias,
            module[1].num_batches_tracked,
            repr(module.load_state_dict(module.state_dict())),
        )

    assert_same_story(story)


def test_an_old_checkpoint_may_lack_the_batch_counter():
    module = build(flow, SOURCE)
    state = module.state_dict()
    del state["1.num_batches_tracked"]
    assert module.load_state_dict(dict(state)) == ([], [])
    assert module.load_state_dict(state, strict=False).missing_keys == ["1.num_batches_tracked"]


def test_assign_adopts_tensors_into_a_meta_module():
    module, state = build(flow, SOURCE).to("meta"), build(flow, SOURCE).double().state_dict()
    module[0].bias.requires_grad_(False)
    module.load_state_dict(state, assign=True)
    state["0.bias"].fill_(3)
    assert module[0].bias.tolist() == [3, 3, 3] and module[0].bias.dtype is flow.float64
    assert module[0].weight.requires_grad and not module[0].bias.requires_grad
    assert module[1].running_var is state["1.running_var"]


def test_extra_state_round_trips():
    module = nn.Sequential(Counter())
    module.load_state_dict({"0._extra_state": [3]})
    assert module.state_dict() == {"0._extra_state": [3]}
    assert module.load_state_dict({}, strict=False).missing_keys == ["0._extra_state"]


def test_hooks_and_overrides_see_what_they_see_in_pytorch():
    def story(library):
        log = []

        class Watched(library.nn.PReLU):
            def _load_from_state_dict(self, *arguments):
                super()._load_from_state_dict(*arguments)
                log.append(self.weight.tolist())

        def rename(old, new):
            return lambda module, state, prefix, *others: state.__setitem__(prefix + new, state.pop(prefix + old))

        def forgive(module, keys):
            log.append((module[1].weight.tolist(), list(keys.unexpected_keys)))
            keys.unexpected_keys.clear()

        module = library.nn.Sequential(Watched(), library.nn.PReLU())
        module[1].register_state_dict_pre_hook(lambda module, *arguments: log.append(arguments))
        module[1].register_state_dict_post_hook(rename("weight", "slope"))
        module[1].register_load_state_dict_pre_hook(rename("slope", "weight"))
        module.register_load_state_dict_post_hook(forgive)
        state = {key: value + 1 for key, value in module.state_dict().items()} | {"spare": None}
        module.load_state_dict(state)
        return log, list(state)

    assert_same_story(story)
