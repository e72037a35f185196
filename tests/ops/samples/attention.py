import contextlib

from tests.ops.table import Input, sample

SINGLE = ("float32",)
WIDE = ("float32", "float64")
QUERY, KEY = (2, 3, 5, 8), (2, 3, 7, 8)


def plain_kernel(m):
    if m.__name__ != "torch":
        return contextlib.nullcontext()
    return m.nn.attention.sdpa_kernel(m.nn.attention.SDPBackend.MATH)


def flash(**options):
    """PyTorch's tiled kernel has the strides to match, but no second derivative."""
    return lambda m, *tensors: m.nn.functional.scaled_dot_product_attention(*tensors, **options)


def attend(**options):
    def function(m, *tensors):
        with plain_kernel(m):
            return flash(**options)(m, *tensors)

    return function


def heads_of_one_projection(m, x):
    return flash(is_causal=True)(
        m, *(each.unflatten(-1, (3, 8)).transpose(1, 2) for each in x.contiguous().chunk(3, -1))
    )


def small(*shapes):
    return [Input(shape, -1, 1) for shape in shapes]


def row(name, function, *inputs, dtypes=SINGLE, **options):
    return sample(
        name, function, *inputs, dtypes=dtypes, **{"special": False, "strides": False, "empty": False} | options
    )


def with_heads(**options):
    def function(m, x, memory, weight, bias, out, *statics):
        named = dict(zip(("static_k", "static_v"), statics)) | options
        with plain_kernel(m):
            forward = m.nn.functional.multi_head_attention_forward
            return forward(x, memory, memory, 8, 2, weight, bias, None, None, False, 0.0, out, None, **named)

    return function


HEADS = small((5, 3, 8), (7, 3, 8), (24, 8), (24,), (8, 8))

SAMPLES = [
    row("multi_head", with_heads(), *HEADS, dtypes=WIDE),
    row("multi_head_static", with_heads(need_weights=False), *HEADS, (6, 9, 4), (6, 9, 4)),
    sample("attention", attend(), *small(QUERY, KEY, (2, 3, 7, 9)), strides=False, special=False),
    row("attention_nan", attend(), (40, 2), (2, 2), (2, 9), order=0, special=True),
    row("attention_projection", heads_of_one_projection, (2, 5, 72), order=1, strides=True),
    row("attention_causal", attend(is_causal=True, scale=0.2), QUERY, KEY, KEY, dtypes=WIDE),
    row("attention_bool_mask", attend(), QUERY, KEY, KEY, Input((3, 5, 7), dtype="bool"), dtypes=WIDE),
    row("attention_float_mask", attend(), QUERY, KEY, KEY, Input((7,), differentiable=False), empty=True),
    row("attention_learned_mask", attend(), QUERY, KEY, KEY, (2, 1, 5, 7), dtypes=WIDE),
    row("attention_unbatched", attend(), (5, 8), (7, 8), (7, 8), strides=True),
    row("attention_broadcast", attend(), (2, 1, 2, 3, 5, 8), (3, 1, 1, 7, 8), (7, 8)),
    row("attention_groups", attend(enable_gqa=True), (2, 6, 5, 8), KEY, KEY, Input((6, 5, 7), dtype="bool")),
    row("attention_unequal_groups", attend(enable_gqa=True), (12, 5, 8), (2, 7, 8), (3, 7, 8), (1, 5, 7)),
    row("attention_bad_groups", attend(enable_gqa=True), (2, 7, 5, 8), KEY, KEY),
    row("attention_groups_without_heads", attend(enable_gqa=True), (5, 8), (7, 8), (7, 8)),
    row("attention_bad_heads", attend(), (2, 6, 5, 8), KEY, KEY),
    row("attention_bad_width", attend(), (2, 3, 5, 4), KEY, KEY),
    row("attention_bad_length", attend(), QUERY, KEY, QUERY),
    row("attention_vectors", attend(), (8,), (8,), (8,)),
    row("attention_bad_mask", attend(), QUERY, KEY, KEY, (5, 6)),
    row("attention_large_mask", attend(), QUERY, KEY, KEY, (2, 2, 3, 5, 7)),
    row("attention_integer_mask", attend(), QUERY, KEY, KEY, Input((5, 7), dtype="int64")),
    row("attention_mixed_types", attend(), QUERY, Input(KEY, dtype="float64"), KEY),
    row("attention_bad_dropout", attend(dropout_p=1.5), QUERY, KEY, KEY),
]
