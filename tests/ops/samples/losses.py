import braidflow as flow
from tests.ops.table import FLOATS, Input, sample

WIDE = ("float32", "float64")
SINGLE = ("float32",)
SHAPE = (3, 19)
PROBABILITIES = Input(SHAPE, 0.05, 0.95)
FACTORS = Input(SHAPE, 0.5, 2, differentiable=False)
CLASS_WEIGHTS = Input((19,), 0.5, 2, differentiable=False)


def labels(*shape, low=0, high=19):
    return Input(shape, low, high, "int64")


def signs(*shape):
    return Input(shape, dtype="bool")


def read(result):
    """Raises a kernel's error at once, so that none is left over for another test."""
    if not result.is_meta and not flow.compiler.is_compiling():
        result.tolist()
    return result


def loss(label, name, *inputs, keywords=(), options=None, reductions=("none", "mean", "sum"), dtypes=WIDE, **fields):
    """A row with each reduction. The last inputs go by `keywords`, and boolean ones become signs."""

    def function(m, *tensors):
        tensors = [each.to(tensors[0].dtype) * 2 - 1 if each.dtype == m.bool else each for each in tensors]
        count = len(tensors) - len(keywords)
        named = dict(zip(keywords, tensors[count:])) | (options or {})
        return [read(getattr(m.nn.functional, name)(*tensors[:count], reduction=each, **named)) for each in reductions]

    return sample(f"{name}_{label}", function, *inputs, dtypes=dtypes, **{"strides": False, **fields})


SMOOTH = {"label_smoothing": 0.2, "ignore_index": 1}

SAMPLES = [
    loss("plain", "cross_entropy", (7, 19), labels(7), dtypes=FLOATS),
    loss("every_option", "cross_entropy", (37, 19), labels(37, high=4), CLASS_WEIGHTS, options=SMOOTH),
    loss("images", "cross_entropy", (2, 19, 5, 17), labels(2, 5, 17), options={"ignore_index": 3}),
    # With no classes at all, PyTorch fails on a reshape of its own here, and smooths by 0 / 0 in "all_ignored".
    loss(
        "images_every_option",
        "cross_entropy",
        (2, 19, 21),
        labels(2, 21, high=4),
        CLASS_WEIGHTS,
        options=SMOOTH,
        empty=False,
    ),
    loss("one_sample", "cross_entropy", (19,), labels(), options={"label_smoothing": 0.1}),
    loss("all_ignored", "cross_entropy", (3, 19), labels(3, low=1, high=2), options=SMOOTH, dtypes=SINGLE, empty=False),
    loss("probabilities", "cross_entropy", SHAPE, PROBABILITIES, CLASS_WEIGHTS, options={"label_smoothing": 0.1}),
    loss("label_too_large", "cross_entropy", SHAPE, labels(3, low=19, high=20), dtypes=SINGLE),
    loss("label_negative", "nll_loss", SHAPE, labels(3, low=-1, high=0), dtypes=SINGLE),
    loss("float_labels", "cross_entropy", SHAPE, (3,), dtypes=SINGLE, empty=False),
    loss("other_batch", "cross_entropy", SHAPE, labels(4), dtypes=SINGLE),
    loss("other_image", "cross_entropy", (3, 19, 5), labels(3, 4), dtypes=SINGLE, empty=False),
    loss("short_weight", "cross_entropy", (3, 20), labels(3), CLASS_WEIGHTS, dtypes=SINGLE, empty=False),
    loss("unknown_reduction", "cross_entropy", SHAPE, labels(3), reductions=["max"], dtypes=SINGLE),
    loss("weighted", "nll_loss", (37, 19), labels(37, high=4), CLASS_WEIGHTS, options={"ignore_index": 1}),
    loss("volumes", "nll_loss", (2, 19, 5, 7, 3), labels(2, 5, 7, 3), dtypes=SINGLE, empty=False),
    loss("plain", "mse_loss", SHAPE, SHAPE, dtypes=FLOATS),
    *(
        loss("weighted", name, SHAPE, SHAPE, FACTORS, keywords=["weight"])
        for name in ("mse_loss", "l1_loss", "huber_loss")
    ),
    loss("plain", "smooth_l1_loss", SHAPE, SHAPE, options={"beta": 2}),
    loss("sharp", "smooth_l1_loss", SHAPE, SHAPE, options={"beta": 0}, dtypes=SINGLE),
    loss("bad_delta", "huber_loss", SHAPE, SHAPE, options={"delta": 0}, dtypes=SINGLE),
    loss("weighted", "binary_cross_entropy", PROBABILITIES, PROBABILITIES, CLASS_WEIGHTS),
    sample(
        "binary_cross_entropy_certain",
        lambda m, x, y: m.nn.functional.binary_cross_entropy(x.detach().round() + (x - x.detach()), y.detach()),
        PROBABILITIES,
        PROBABILITIES,
        dtypes=SINGLE,
    ),
    loss("out_of_range", "binary_cross_entropy", SHAPE, PROBABILITIES, dtypes=SINGLE),
    loss("other_shape", "binary_cross_entropy", PROBABILITIES, CLASS_WEIGHTS, dtypes=SINGLE),
    loss("plain", "binary_cross_entropy_with_logits", Input(SHAPE, -90, 90), PROBABILITIES),
    loss(
        "weighted",
        "binary_cross_entropy_with_logits",
        SHAPE,
        PROBABILITIES,
        FACTORS,
        CLASS_WEIGHTS,
        keywords=["pos_weight"],
    ),
    loss("plain", "kl_div", SHAPE, PROBABILITIES, reductions=["none", "batchmean"]),
    loss("log_target", "kl_div", SHAPE, SHAPE, reductions=["sum"], options={"log_target": True}),
    loss("full", "poisson_nll_loss", SHAPE, Input(SHAPE, 0.1, 4), options={"full": True}, special=False),
    loss("rates", "poisson_nll_loss", PROBABILITIES, FACTORS, options={"log_input": False}),
    loss("floored", "gaussian_nll_loss", SHAPE, SHAPE, Input((3,), 0.1, 2), options={"full": True, "eps": 1}),
    loss("negative", "gaussian_nll_loss", SHAPE, SHAPE, SHAPE, dtypes=SINGLE),
    loss("plain", "margin_ranking_loss", (19,), (19,), signs(19), options={"margin": 0.5}),
    loss("plain", "hinge_embedding_loss", SHAPE, signs(*SHAPE)),
    loss("plain", "cosine_embedding_loss", (9, 5), (9, 5), signs(9), options={"margin": -0.2}),
    loss("plain", "soft_margin_loss", SHAPE, signs(*SHAPE)),
    loss("weighted", "multilabel_soft_margin_loss", SHAPE, PROBABILITIES, CLASS_WEIGHTS),
    loss(
        "weighted",
        "multi_margin_loss",
        SHAPE,
        labels(3),
        CLASS_WEIGHTS,
        keywords=["weight"],
        options={"p": 2},
        order=1,
        # PyTorch returns uninitialised memory for an empty batch.
        empty=False,
        special=False,
    ),
    loss("swapped", "triplet_margin_loss", (9, 5), (9, 5), (9, 5), options={"swap": True}),
]
