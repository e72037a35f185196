import copy
import inspect
import pickle

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow import nn
from tests.graph.support import Trainer, assert_close, eager_step
from tests.nn.pairs import assert_same_error, assert_same_story, build, convert, twins, values
from tests.support import assert_matches, dtype_name

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mismatched")

TARGET, SOURCE, OTHER = values(5, 3, 8), values(7, 3, 8, seed=1), values(7, 3, 8, seed=2)
TARGET_FIRST, SOURCE_FIRST = (each.swapaxes(0, 1).copy() for each in (TARGET, SOURCE))
PADDING = np.arange(7) >= np.array([[7], [4], [1]])
CAUSAL = np.triu(np.ones((5, 5), bool), 1)
LAYER = "8,2,16,0.0"

ATTENTIONS = [
    ("8,2", (TARGET, TARGET, TARGET), {}),
    ("8,2", (TARGET, TARGET, TARGET), {"attn_mask": CAUSAL, "is_causal": True}),
    ("8,2", (TARGET,) * 3, {"attn_mask": CAUSAL, "is_causal": True, "key_padding_mask": PADDING[:, :5]}),
    ("8,4,bias=False", (TARGET, SOURCE, SOURCE), {"key_padding_mask": PADDING}),
    ("8,2", (TARGET, SOURCE, OTHER), {"attn_mask": values(6, 5, 7), "average_attn_weights": False}),
    ("8,2", (TARGET, SOURCE, OTHER), {"attn_mask": values(5, 7), "key_padding_mask": values(3, 7)}),
    ("8,2,kdim=3,vdim=5", (TARGET, SOURCE[..., :3], OTHER[..., :5]), {}),
    ("8,2,add_bias_kv=True", (TARGET, SOURCE, SOURCE), {"key_padding_mask": PADDING}),
    ("8,2,add_bias_kv=True,add_zero_attn=True", (TARGET, SOURCE, OTHER), {"attn_mask": values(5, 7) > 0}),
    ("8,2,batch_first=True", (TARGET_FIRST, SOURCE_FIRST, SOURCE_FIRST), {"key_padding_mask": PADDING}),
    ("8,2,batch_first=True", (TARGET[:, 0], SOURCE[:, 0], OTHER[:, 0]), {"key_padding_mask": PADDING[1]}),
    ("8,2", (TARGET[:, 0], SOURCE[:, 0], OTHER[:, 0]), {"attn_mask": values(2, 5, 7), "average_attn_weights": False}),
    ("8,2,1.0", (TARGET, SOURCE, OTHER), {}),
]
CASES = [
    *[
        (f"MultiheadAttention({source})", inputs, options | {"need_weights": need_weights})
        for source, inputs, options in ATTENTIONS
        for need_weights in (True, False)
    ],
    ("MultiheadAttention(8,2,0.5).eval()", (TARGET, SOURCE, OTHER), {}),
    (f"TransformerEncoderLayer({LAYER})", (SOURCE,), {"src_key_padding_mask": PADDING}),
    (f"TransformerEncoderLayer({LAYER},'gelu',0.1,True,True,False)", (TARGET_FIRST,), {"src_mask": CAUSAL}),
    (f"TransformerDecoderLayer({LAYER},SiLU(),norm_first=True)", (TARGET, SOURCE), {"memory_mask": values(5, 7)}),
    (f"TransformerEncoder(TransformerEncoderLayer({LAYER}),2,LayerNorm(8))", (TARGET[:, 0],), {"mask": CAUSAL}),
    (f"TransformerDecoder(TransformerDecoderLayer({LAYER}),2)", (TARGET, SOURCE), {"tgt_mask": CAUSAL}),
    ("Transformer(8,2,1,1,16).eval()", (SOURCE, TARGET), {"tgt_mask": CAUSAL, "tgt_is_causal": True}),
    (
        "Transformer(8,2,1,2,16,0.0,batch_first=True)",
        (SOURCE_FIRST, TARGET_FIRST),
        {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING, "tgt_key_padding_mask": PADDING[:, :5]},
    ),
]
cases = pytest.mark.parametrize("source, inputs, options", CASES, ids=[case[0] for case in CASES])


def step(library, layer, inputs, options, call=None):
    """The results and all the gradients. An array that is given twice becomes one tensor."""
    layer.zero_grad()
    tensors = {id(each): convert(library, each, requires_grad=True) for each in inputs}
    named = {name: convert(library, each) for name, each in options.items()}
    results = (call or layer)(*(tensors[id(each)] for each in inputs), **named)
    results = [each for each in (results if isinstance(results, tuple) else [results]) if each is not None]
    sum((each * library.tensor(values(*each.shape, seed=3))).sum() for each in results).backward()
    return results, [each.grad for each in (*tensors.values(), *layer.parameters())]


@cases
def test_matches_pytorch(source, inputs, options):
    ours, theirs = twins(source)
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    assert_matches(step(flow, ours, inputs, options), step(torch, theirs, inputs, options))


@pytest.mark.parametrize("source, inputs, options", [CASES[index] for index in (0, 16, 17, -1)])
def test_compiled_equals_eager(source, inputs, options):
    layer = twins(source)[0]
    compiled = flow.compile(layer, fullgraph=True)
    assert_close(step(flow, layer, inputs, options, compiled), step(flow, layer, inputs, options))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.2, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.RMSNorm(16))

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1])
        return self.encoder(self.embedding(text), mask, text == 10).mean(1)


def test_a_graph_trains_natively_with_the_dropout_of_eager_mode():
    text, labels, first = flow.randint(11, (4, 70)), flow.randint(16, (4,)), Classifier()
    second = copy.deepcopy(first)
    optimizers = [flow.optim.SGD(each.parameters(), 0.1) for each in (first, second)]
    graph, losses = Trainer(first, optimizers[0]), []
    for train in (graph, lambda *batch: eager_step(second, optimizers[1], *batch)):
        flow.manual_seed(0)
        losses.append([train(text, labels).detach().clone() for _ in range(3)])
    assert_close(*losses)
    assert_close(dict(first.state_dict()), dict(second.state_dict()))
    assert "in 1 segment" in repr(graph)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_sample_that_is_all_padding_gives_the_bias_and_finite_gradients(need_weights):
    layer, padding = twins("MultiheadAttention(8,2)")[0], np.arange(7) >= np.array([[7], [0], [1]])
    options = {"key_padding_mask": padding, "need_weights": need_weights}
    results, gradients = step(flow, layer, (TARGET, SOURCE, OTHER), options)
    assert_close(results[0][:, 1], layer.out_proj.bias.expand(5, 8))
    assert not any(weights[1].any() for weights in results[1:])
    assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize("need_weights", [False, True])
def test_types_under_autocast(need_weights):
    def story(library):
        layer, x = library.nn.MultiheadAttention(8, 2, add_bias_kv=True), library.ones(5, 3, 8)
        with library.autocast("cpu"):
            results = layer(x, x, x, need_weights=need_weights, attn_mask=library.zeros(5, 5))
            direct = library.nn.functional.scaled_dot_product_attention(x, x, x.bfloat16(), library.zeros(3, 3))
        results[0].sum().backward()
        return [dtype_name(each) for each in (*results, direct, layer.bias_k.grad) if each is not None]

    assert_same_story(story)


@pytest.mark.parametrize(
    "source",
    """MultiheadAttention(8,3) MultiheadAttention(0,1) TransformerEncoderLayer(8,2,activation='tanh')
    A(X[0,0],X[0,0],X[0,0]) A(X,X[0],X[0]) A(X[...,:4],X,X) A(X,X,X[:4]) A(X,X,X[...,:4]) A(X,X[:,:2],X[:,:2])
    A(X,X,X,is_causal=True) A(X,X,X,X[0]) A(X,X,X,X[0,:,:5].long()) A(X,X,X,X[0,0,:5]) A(X,X,X,attn_mask=X[0])
    A(X,X,X,attn_mask=X) A(X,X,X,attn_mask=X[0,0]) A(X[0],X[0],X[0],attn_mask=X) Transformer(8,2,1,1,4)(X,X[:,:2])
    Transformer(8,2,1,1,4)(X,X[...,:4])""".split(),
)
def test_bad_arguments_raise_as_in_pytorch(source):
    source = source.replace("A(", "MultiheadAttention(8,2)(").replace("X", "t(0.0).expand(5,3,8)")
    assert_same_error(lambda library: build(library, source))


@pytest.mark.parametrize(
    "source",
    ["MultiheadAttention(600,2,add_bias_kv=True,kdim=50)", "MultiheadAttention(64,2)", "Transformer(600,2,1,0,700)"],
)
def test_initial_values_are_distributed_as_in_pytorch(source):
    flow.manual_seed(0), torch.manual_seed(0)
    for ours, theirs in zip(*(build(each, source).state_dict().values() for each in (flow, torch)), strict=True):
        np.testing.assert_allclose(ours.numpy().std(), theirs.numpy().std(), rtol=0.15)


@pytest.mark.parametrize("name", [name for name in nn.modules.__all__ if name.startswith(("Transformer", "Multihead"))])
def test_forward_has_pytorchs_arguments(name):
    def story(library):
        parameters = inspect.signature(getattr(library.nn, name).forward).parameters.values()
        return [(each.name, each.default) for each in parameters]

    assert_same_story(story)


def test_the_square_mask():
    assert_same_story(lambda library: library.nn.Transformer.generate_square_subsequent_mask(4, dtype=library.float64))
