import math

from tests.ops.table import sample


def row(name, function, *inputs, dtypes=("float64",), **fields):
    """PyTorch's results are column-major because LAPACK's are, and what LAPACK makes of NaN varies by vendor."""
    return sample(name, function, *inputs, dtypes=dtypes, strides=False, special=False, **fields)


def definite(m, x):
    return x @ x.transpose(-1, -2) + m.eye(x.shape[-2], dtype=x.dtype, device=x.device)


def squared(results):
    """Eigenvectors and singular vectors are defined only up to their sign."""
    return [each * each for each in results]


SAMPLES = [
    row(
        "vector_norm",
        lambda m, x: (m.linalg.vector_norm(x, 3, (0, 2)), m.linalg.norm(x), m.linalg.norm(x, 1, 1)),
        (2, 3, 4),
    ),
    # PyTorch drops the history of some norms of empty matrices.
    *(
        row(
            f"matrix_norm_{order}",
            lambda m, x, order=order: m.linalg.norm(x, order, (2, 0), True),
            (2, 3, 4),
            empty=False,
        )
        for order in ("fro", "nuc", 1, -1, 2, -2, math.inf)
    ),
    row("matrix_norm_values", lambda m, x: [m.linalg.matrix_norm(x, each) for each in (1, 2)], (3, 4), order=0),
    row("matrix_norm_unknown", lambda m, x: m.linalg.matrix_norm(x, 3), (3, 4)),
    row("inv", lambda m, x: m.linalg.inv(definite(m, x) + x), (2, 3, 3), dtypes=["float32", "float64"]),
    row("inv_not_square", lambda m, x: x.inverse(), (3, 4)),
    row("solve", lambda m, x, y, z: (m.linalg.solve(x, y), m.linalg.solve(x, z)), (2, 3, 3), (3, 4), (3,), empty=False),
    row("solve_right", lambda m, x, y: m.linalg.solve(x, y, left=False), (3, 3), (2, 4, 3)),
    row("det", lambda m, x: (m.linalg.det(x), m.linalg.slogdet(x).logabsdet, definite(m, x).logdet()), (2, 3, 3)),
    row("cholesky", lambda m, x: [m.linalg.cholesky(definite(m, x), upper=each) for each in (False, True)], (2, 3, 4)),
    row("eigh", lambda m, x: squared(m.linalg.eigh(definite(m, x))), (2, 3, 4), empty=False),
    row("eigvalsh_upper", lambda m, x: m.linalg.eigvalsh(x, "U"), (3, 3), order=1),
    row("svd_tall", lambda m, x: squared(m.linalg.svd(x, full_matrices=False)), (2, 4, 3)),
    row("svd_wide", lambda m, x: squared(m.linalg.svd(x, full_matrices=False)), (3, 5)),
    row("svd_full", lambda m, x: m.linalg.svd(x).S, (3, 5)),
    row("qr", lambda m, x: m.linalg.qr(x), (2, 4, 3), empty=False),
    row("qr_modes", lambda m, x: (m.linalg.qr(x, "complete"), m.linalg.qr(x, "r")), (4, 3), order=0),
    row("pinv", lambda m, x: (m.linalg.pinv(x), x.transpose(-1, -2).pinverse()), (2, 4, 3)),
    row("low_rank", lambda m, x: (m.linalg.pinv(x @ x.t()), m.linalg.matrix_rank(x @ x.t())), (4, 2), order=1),
]
