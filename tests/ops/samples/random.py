"""The streams differ from PyTorch's, so these rows have certain outcomes or bad arguments."""

from tests.ops.samples.pooling import IMAGES, call
from tests.ops.table import EVERY_TYPE, FLOATS, Input, sample

MATRIX = (3, 37)
CERTAIN = {
    "uniform": lambda m, x: (x * 1).uniform_(2, 2),
    "normal": lambda m, x: m.normal(x, 0),
    "normal_in_place": lambda m, x: (x * 1).normal_(3, 0),
    "bernoulli": lambda m, x: m.bernoulli(x * 0 + 1),
    "poisson": lambda m, x: m.poisson(x * 0),
    "rand_like": lambda m, x: m.rand_like(x).floor(),
}
REFUSED = {
    "rand_integers": lambda m: m.rand(3, dtype=m.int64),
    "randn_integers": lambda m: m.randn(3, dtype=m.int64),
    "rand_without_size": lambda m: m.rand(),
    "rand_out_of_other_type": lambda m: m.rand(3, dtype=m.float64, out=m.empty(3)),
    "rand_negative_size": lambda m: m.rand(-1),
    "randint_empty_range": lambda m: m.randint(3, 3, (2,)),
    "randint_too_wide": lambda m: m.randint(300, (2,), dtype=m.uint8),
    "randint_without_size": lambda m: m.randint(0, 5),
    "randperm_negative": lambda m: m.randperm(-1),
    "randperm_inexact": lambda m: m.randperm(5000, dtype=m.float16),
    "uniform_reversed": lambda m: m.empty(3).uniform_(2, 1),
    "uniform_too_wide": lambda m: m.empty(3).uniform_(-3e38, 3e38),
    "uniform_expanded": lambda m: m.empty(1).expand(3).uniform_(),
    "normal_into_leaf": lambda m: m.empty(3, requires_grad=True).normal_(),
    "normal_negative_std": lambda m: m.normal(m.zeros(3), -m.ones(3)),
    "normal_mismatch": lambda m: m.normal(m.zeros(3), m.ones(4)),
    "bernoulli_above_one": lambda m: m.bernoulli(m.full((3,), 1.5)),
    "bernoulli_mismatch": lambda m: m.empty(3).bernoulli_(m.ones(2, 3)),
    "exponential_zero_rate": lambda m: m.empty(3).exponential_(0),
    "geometric_certain": lambda m: m.empty(3).geometric_(1),
    "poisson_negative": lambda m: m.poisson(-m.ones(3)),
    "multinomial_too_many": lambda m: m.multinomial(m.ones(3), 4),
    "multinomial_zeros": lambda m: m.multinomial(m.zeros(2, 3), 1),
    "multinomial_nan": lambda m: m.multinomial(m.full((3,), float("nan")), 2, True),
}

SAMPLES = [
    *(sample(name, function, MATRIX, order=1, special=False, strides=False) for name, function in CERTAIN.items()),
    *(sample(name, function, dtypes=FLOATS[:1]) for name, function in REFUSED.items()),
    sample("randint_like", lambda m, x: m.randint_like(x, 1, 2), MATRIX, dtypes=EVERY_TYPE),
    sample("randint_keywords", lambda m: [m.randint(1, (3,)), m.randint(high=1, size=(2,)), m.randint(4, 5, size=())]),
    sample("rand_out", lambda m: m.rand(9000, layout=m.strided, out=m.empty(0, dtype=m.bfloat16)).floor()),
    sample("randperm_short", lambda m: [m.randperm(0), m.randperm(1, dtype=m.float32)]),
    sample(
        "multinomial",
        lambda m, x: m.multinomial(x * (x == x.amax(1, True)), 1),
        Input(MATRIX, 1, 2),
        dtypes=FLOATS[:2],
        special=False,
        empty=False,
    ),
    sample("dropout_all", call("dropout", 1.0), IMAGES),
    sample("dropout_evaluating", call("dropout", 0.5, False), MATRIX),
    sample("dropout_above_one", call("dropout", 1.5), MATRIX),
    sample("dropout2d_all", call("dropout2d", 1.0), IMAGES),
    sample("dropout1d_images", call("dropout1d"), IMAGES),
    sample("alpha_dropout_all", call("alpha_dropout", 1.0, True), MATRIX),
]
