from tests.ops.table import FLOATS, NUMBERS, Input, sample


def unit(*shape):
    return Input(shape, -1, 1)


def product(name, function, *shapes, **options):
    return sample(name, function, *(unit(*shape) for shape in shapes), **options)


def einsum(equation, *shapes):
    return product(
        f"einsum_{equation}", lambda m, *xs: m.einsum(equation, *xs), *shapes, dtypes=FLOATS[:2], strides=False
    )


SAMPLES = [
    sample("mm", lambda m, x, y: m.mm(x, y), (7, 19), (19, 37), dtypes=NUMBERS),
    product(
        "mm_turned",
        lambda m, x, y: (x.t() @ y, y.t() @ x, x @ x.t(), x.t() @ y.t().contiguous().t()),
        (21, 70),
        (21, 130),
    ),
    product("mm_deep", lambda m, x, y: x @ y / 8, (13, 1301), (1301, 67), dtypes=FLOATS[:2]),
    product("mm_mismatch", lambda m, x, y: x @ y, (3, 4), (5, 6)),
    product("mm_types", lambda m, x, y: x @ y.double(), (3, 4), (4, 6), dtypes=["float32"], empty=False),
    product("bmm", lambda m, x, y: m.bmm(x, y), (3, 5, 17), (3, 17, 9)),
    product("matmul_broadcast", lambda m, x, y: x @ y, (2, 1, 5, 7), (3, 7, 4)),
    product("matmul_folded", lambda m, x, y: x @ y, (2, 3, 5, 7), (7, 4)),
    product(
        "matmul_vectors", lambda m, x, v, w: (x @ v, w @ x, v @ v, x[0].mv(v)), (2, 19, 7), (7,), (19,), empty=False
    ),
    product("linear", lambda m, x, w, b: m.nn.functional.linear(x, w, b), (2, 5, 19), (70, 19), (70,)),
    product(
        "linear_one_output", lambda m, x, w, b: m.nn.functional.linear(x, w, b), (5, 19), (1, 19), (1,), empty=False
    ),
    product("linear_mismatch", lambda m, x, w: m.nn.functional.linear(x, w), (5, 19), (3, 18), empty=False),
    product(
        "bilinear",
        lambda m, *xs: m.nn.functional.bilinear(*xs),
        (5, 3),
        (5, 4),
        (2, 3, 4),
        (2,),
        special=False,
        empty=False,
    ),
    product("addmm", lambda m, b, x, y: (m.addmm(b, x, y), m.addmm(b, x, y, beta=0.5, alpha=2)), (6,), (5, 7), (7, 6)),
    product("addmm_ignored", lambda m, b, x, y: m.addmm(b, x, y, beta=0), (5, 6), (5, 7), (7, 6)),
    product("addmv", lambda m, b, x, y: m.addmv(b, x, y, alpha=2), (5,), (5, 7), (7,)),
    product("baddbmm", lambda m, b, x, y: m.baddbmm(b, x, y, beta=2), (5, 1), (2, 5, 7), (2, 7, 6)),
    product("outer", lambda m, x, y: m.outer(x, y), (5,), (19,)),
    product("inner", lambda m, x, y: m.inner(x, y), (2, 3, 7), (5, 7)),
    product("tensordot", lambda m, x, y: m.tensordot(x, y, ([0, 2], [1, 0])), (2, 3, 4), (4, 2, 5)),
    einsum("bhqd,bhkd->bhqk", (2, 3, 5, 7), (2, 3, 4, 7)),
    einsum("...ij,...jk", (2, 1, 3, 4), (5, 4, 6)),
    einsum("ii", (4, 4)),
    einsum("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
    einsum("i,j->ij", (3,), (4,)),
    einsum("ij,ik->", (3, 5), (3, 4)),
    einsum("ij,jk->iz", (2, 3), (3, 4)),
]
