from tests.ops.table import FLOATS, Input, sample

ANY, FAR = Input((2, 3, 19), -7, 7), Input((37,), -200, 200)
FLOAT, WIDE = ["float32"], ["float32", "float64"]
PLAIN = (
    "relu relu6 leaky_relu rrelu hardtanh hardsigmoid hardswish hardshrink softshrink elu selu celu silu mish softplus "
    "softsign logsigmoid tanhshrink sigmoid tanh"
)
# PyTorch has no second derivative of this one.
ORDERS = {"hardsigmoid": 1}


def row(label, name, *arguments, input=ANY, dtypes=WIDE, special=True, **keywords):
    def function(m, x):
        return getattr(m.nn.functional, name)(x, *arguments, **keywords)

    return sample(label, function, input, dtypes=dtypes, special=special, order=ORDERS.get(name, 2))


SAMPLES = [
    *(row(name, name) for name in PLAIN.split()),
    *(row(f"{name}_far", name, input=FAR) for name in ("silu", "mish", "elu", "softplus", "logsigmoid", "sigmoid")),
    row("relu_types", "relu", dtypes=["int64", "bool", *FLOATS[2:]]),
    # PyTorch's float32 kernel makes NaN of +inf, unlike its float64 one.
    row("gelu", "gelu", dtypes=["float64", "float32", "bfloat16"]),
    row("gelu_tanh", "gelu", approximate="tanh"),
    row("gelu_unknown", "gelu", approximate="fast"),
    row("gelu_integers", "gelu", dtypes=["int64"]),
    row("leaky_relu_slope", "leaky_relu", -0.2, dtypes=FLOAT),
    row("hardtanh_limits", "hardtanh", -1.5, 2.5, dtypes=["float32", "int64", "uint8"]),
    row("hardtanh_crossed", "hardtanh", 2, 1),
    row("threshold", "threshold", 1, 20, dtypes=[*WIDE, "int64"]),
    row("elu_alpha", "elu", 0.3),
    row("celu_alpha", "celu", 2.5),
    row("celu_zero", "celu", 0),
    row("softplus_beta", "softplus", 2, 5),
    row("softshrink_negative", "softshrink", -1),
    row("glu", "glu", 0),
    row("glu_odd", "glu", 1, input=Input((2, 3))),
    sample("prelu", lambda m, x, w: m.nn.functional.prelu(x, w), ANY, (3,), dtypes=WIDE),
    sample("prelu_shared", lambda m, x, w: x.prelu(w), (37,), (1,), dtypes=FLOAT),
    sample("prelu_mismatch", lambda m, x, w: x.prelu(w), ANY, (4,), dtypes=FLOAT),
]
