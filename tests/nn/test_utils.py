import math

import pytest

import braidflow as flow
from tests.nn.pairs import assert_same_error, assert_same_story, twins, values


def parameters(library):
    """The last one has no gradient."""
    made = [library.nn.Parameter(library.tensor(values(*shape))) for shape in [(3, 2), (), (4,), (2,)]]
    for seed, parameter in enumerate(made[:-1]):
        parameter.grad = library.tensor(values(*parameter.shape, seed=seed))
    return made


@pytest.mark.parametrize("max_norm, order", [(0.5, 2), (100, 2), (0.5, 1), (0.5, 3.5), (0.1, "inf"), (0.5, 0)])
def test_clipping_by_norm(max_norm, order):
    def story(library):
        made = parameters(library)
        return library.nn.utils.clip_grad_norm_(iter(made), max_norm, order), [each.grad for each in made]

    assert_same_story(story)


def test_clipping_by_value_and_edge_cases():
    def story(library):
        made, utils = parameters(library), library.nn.utils
        utils.clip_grad_value_(made, 0.2)
        norms = utils.clip_grad_norm_(made[0], 0.1), utils.clip_grad_norm_(made[-1], 1), utils.get_total_norm(made)
        return norms, [each.grad for each in made]

    assert_same_story(story)


def test_a_non_finite_norm_can_raise_before_any_change():
    made = parameters(flow)
    made[1].grad.fill_(math.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        flow.nn.utils.clip_grad_norm_(made, 1, error_if_nonfinite=True)
    assert made[0].grad.tolist() == parameters(flow)[0].grad.tolist()


def test_parameters_as_a_vector():
    def story(library):
        made = parameters(library)
        vector = library.nn.utils.parameters_to_vector(made)
        library.nn.utils.vector_to_parameters(vector * 2, made)
        return vector, made, [each.is_leaf for each in made]

    assert_same_story(story)
    assert_same_error(lambda library: library.nn.utils.vector_to_parameters(library.ones(7), parameters(library)))


@pytest.mark.parametrize(
    "source, shape",
    [
        ("Conv2d(4, 6, 3, groups=2), BatchNorm2d(6)", (2, 4, 5, 5)),
        ("Conv1d(4, 6, 3, bias=False), BatchNorm1d(6, affine=False)", (2, 4, 5)),
        ("ConvTranspose2d(4, 6, 2, groups=2), BatchNorm2d(6)", (2, 4, 3, 3)),
        ("Linear(4, 6), BatchNorm1d(6)", (3, 4)),
    ],
)
def test_fusion_keeps_the_result(source, shape):
    pair, x = twins(f"Sequential({source})")[0], flow.tensor(values(*shape))
    pair(x)
    with pytest.raises(AssertionError, match="eval"):
        flow.nn.utils.fuse_conv_bn_eval(*pair)
    fused = flow.nn.utils.fusion.fuse_conv_bn_eval(*pair.eval(), transpose="Transpose" in source)
    assert (fused(x) - pair(x)).abs().max().item() < 1e-12


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "padding_value": -1.0}, {"padding_side": "left"}])
def test_pad_sequence(options):
    def story(library):
        sequences = [library.tensor(values(length, 2), requires_grad=True) for length in (2, 0, 3)]
        padded = library.nn.utils.rnn.pad_sequence(sequences, **options)
        (padded * padded).sum().backward()
        return padded, sequences[0].grad, library.nn.utils.rnn.pad_sequence([library.arange(2), library.arange(3)])

    assert_same_story(story)


def test_unpad_sequence():
    def story(library):
        return library.nn.utils.rnn.unpad_sequence(library.tensor(values(3, 2, 4)), library.tensor([1, 3]))

    assert_same_story(story)


@pytest.mark.parametrize("shapes, side", [([], "right"), ([(2, 2), (2, 3)], "right"), ([(2,)], "up")])
def test_bad_sequences_raise_as_in_pytorch(shapes, side):
    assert_same_error(
        lambda library: library.nn.utils.rnn.pad_sequence([*map(library.ones, shapes)], padding_side=side)
    )


def test_skip_init_draws_no_random_numbers():
    flow.manual_seed(0)
    layer, after = flow.nn.utils.skip_init(flow.nn.Linear, 2, 3), flow.rand(2)
    flow.manual_seed(0)
    assert after.tolist() == flow.rand(2).tolist()
    assert layer.weight.is_cpu and layer.weight.shape == (3, 2)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_layer_whose_norm_was_removed_is_called_without_hooks(name):
    layer = getattr(flow.nn.utils, name)(flow.nn.Linear(2, 2))
    assert layer._hook_options
    assert not getattr(flow.nn.utils, f"remove_{name}")(layer)._hook_options
