from tests.ops.samples.indexing import SOME, bad, index, row


def padded(widths, mode="constant", value=None):
    return lambda m, x: m.nn.functional.pad(x, widths, mode, value)


def channels_last(function):
    return lambda m, x: function(m, x.contiguous(memory_format=m.channels_last))


def reshaped_in_place(m, x):
    base = x * 2
    earlier, part = base[1], base[:, 1:]
    base.unsqueeze_(0).transpose_(1, 2).squeeze_(0)
    part.t_().mul_(3)
    earlier.add_(1)
    return base, part, earlier


def long_chain(m, x):
    view = base = x * 1
    for _ in range(70):
        view = view.t()
    view[1].mul_(2)
    return base, view


def ranges(name, *calls):
    return lambda m: [getattr(m, name)(*arguments) for arguments in calls]


BLOCKS = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
SAMPLES = [
    row("cat", lambda m, x, y: m.cat([x, y, x], 1), (2, 3, 4, 5), (2, 19, 4, 5), dtypes=SOME),
    row("cat_promoted", lambda m, x, i: m.cat((i, x.new_zeros(0), x), -1), (2, 3), index((2, 4), 5)),
    row("cat_many", lambda m, x, y: [m.cat([x, y] * 6, dim) for dim in range(4)], (2, 3, 4, 5), (2, 3, 4, 5)),
    row("cat_channels_last", channels_last(lambda m, x: (m.cat([x, x], 1), m.stack([x, x]))), (2, 3, 4, 5)),
    row("stack", lambda m, x, y: [m.stack([x, y], dim) for dim in (0, 1, -1)], (3, 19), (3, 19)),
    row("stack_many", lambda m, x, y: [m.stack([x, y] * 6, dim) for dim in (0, 1, -1)], (3, 19), (3, 19), dtypes=SOME),
    row("stack_scalars", lambda m, x, y: m.stack([x, y] * 6), (), ()),
    row("stacks", lambda m, x: [f([x, x]) for f in (m.hstack, m.vstack, m.dstack, m.column_stack)], (3,), empty=False),
    row("chunk", lambda m, x: (x.chunk(3, 1), x.chunk(9)), (2, 7)),
    row(
        "tensor_split",
        lambda m, x: (x.tensor_split(3, 1), x.tensor_split([1, 9, -2]), x.hsplit([2]), x.vsplit(2)),
        (4, 7),
    ),
    row("transposes", lambda m, x: (x.mT, x[0].T, x.movedim(0, -1), x.movedim((0, 2), (1, 0))), (2, 3, 4)),
    row(
        "like",
        lambda m, x, y: (x.view_as(y), x.reshape_as(y), x[:1].expand_as(x), x.ravel()),
        (2, 6),
        (2, 3, 2),
        empty=False,
    ),
    row("unflatten", lambda m, x: x.unflatten(1, (2, -1)), (3, 6, 4, 5)),
    row(
        "broadcasts",
        lambda m, x, y: (*m.broadcast_tensors(x, y), m.broadcast_shapes(x.shape, y.shape, 1)),
        (3, 1),
        (4,),
    ),
    row("meshgrid", lambda m, x, y: [m.meshgrid(x, y, x, indexing=each) for each in ("ij", "xy")], (3,), (4,)),
    row("cartesian_prod", lambda m, x, y: m.cartesian_prod(x, y), (3,), (4,)),
    row("atleast", lambda m, *xs: (m.atleast_1d(xs[0]), m.atleast_2d(*xs), m.atleast_3d(xs)), (), (3,), (3, 2)),
    row("diagonal", lambda m, x: (x.diagonal(), x.diagonal(1, 2, 0), x.diagonal(-9)), (3, 4, 5)),
    row("diag", lambda m, x, y: (x.diag(1), y.diag(-1), x.trace(), x.diag_embed(1, 0, 2), x.diagflat()), (3, 4), (2,)),
    row("block_diag", lambda m, x, y: m.block_diag(x, y, x), (3, 4), (2,), empty=False),
    row(
        "fill_diagonal", lambda m, x: [x.contiguous().clone().fill_diagonal_(5, wrap) for wrap in (False, True)], (9, 3)
    ),
    row("triangles", lambda m, x: (x.tril(), x.triu(2), x.tril(-1), x.clone().triu_(-1)), (2, 3, 19), dtypes=SOME),
    row("triangle_indices", lambda m: (m.tril_indices(3, 4, -1), m.triu_indices(4, 3, 1, dtype=m.int32))),
    row(
        "as_strided",
        lambda m, x: [x[1:].as_strided((2, 3), *rest) for rest in ([(1, 1)], [(1, 4), 5])],
        (4, 5),
        empty=False,
    ),
    row("as_strided_expanded", lambda m, x: x.expand(3, 5).as_strided((2, 2), (2, 1)), (5,), empty=False),
    row(
        "view_dtype",
        lambda m, i: (i.clone().contiguous()[1:].view(m.int32), i.view(m.float64).view(m.int64)),
        index((3, 4), 99),
        empty=False,
    ),
    row("reshaped_in_place", reshaped_in_place, (3, 4), empty=False),
    row("long_chain", long_chain, (3, 4), empty=False),
    row("unfold", lambda m, x: (x.unfold(1, 3, 2), x.unfold(-1, 1, 3)), (2, 8, 5)),
    row("unfold_blocks", lambda m, x: m.nn.functional.unfold(x, **BLOCKS), (2, 3, 5, 6)),
    row("fold", lambda m, x: m.nn.functional.fold(x, (5, 6), **BLOCKS), (2, 18, 20)),
    row("fold_single", lambda m, x: m.nn.functional.fold(m.nn.functional.unfold(x, 2), (3, 4), 2), (2, 3, 4)),
    row("pixel_shuffle", lambda m, x: m.nn.functional.pixel_shuffle(x, 2), (2, 12, 3, 5), empty=False),
    row("pixel_unshuffle", lambda m, x: m.nn.functional.pixel_unshuffle(x, 2), (2, 3, 4, 6), empty=False),
    row(
        "shuffles_channels_last",
        channels_last(lambda m, x: (m.pixel_shuffle(x, 2), m.channel_shuffle(x, 4))),
        (2, 12, 3, 5),
        empty=False,
    ),
    row("pad", padded((1, 2, 0, 3), value=1), (2, 3, 4, 19), dtypes=SOME),
    row("pad_channels_last", channels_last(padded((1, 2, 0, 3, 1, 1))), (2, 3, 4, 5)),
    row("pad_cut", padded((-1, 2, 1, -2)), (3, 4, 5), strides=False),
    *(
        row(f"pad_{mode}_{len(widths) // 2}", padded(widths, mode), shape)
        for mode in ("reflect", "replicate", "circular")
        for widths, shape in (((3, -1), (2, 5)), ((2, 3, 0, 1), (2, 19, 3, 4)), ((1, 0, 2, 2, 1, 1), (6, 2, 3, 4)))
    ),
    row(
        "flip",
        lambda m, x: (x.flip(0, -1), m.flip(x, [1]), x.fliplr(), x.flipud(), x.flip(())),
        (2, 3, 4, 19),
        dtypes=SOME,
    ),
    row(
        "scatters",
        lambda m, x, y: (x.select_scatter(y, 1, -1), x.diagonal_scatter(y), x.slice_scatter(y[:, None], 1, 3)),
        (3, 4),
        (3,),
        strides=False,
    ),
    row("squeeze_nothing", lambda m, x: (x.squeeze(()), x.split(split_size=2)), (3, 1)),
    row("narrow_copy", lambda m, x: x.narrow_copy(1, 1, 2), (3, 4), empty=False),
    row("rot90", lambda m, x: [x.rot90(turns, (2, 0)) for turns in range(-1, 3)], (2, 3, 4)),
    row("roll", lambda m, x: (x.roll(2), x.roll((1, -7), (0, 2))), (2, 3, 4), strides=False),
    row("repeat", lambda m, x: (x.repeat(2, 1, 3), x.repeat(1, 1), x.tile(2), x.repeat(0, 2)), (3, 4)),
    row("repeat_interleave", lambda m, x: (x.repeat_interleave(2), x.repeat_interleave(3, 0)), (3, 4)),
    row(
        "repeat_counts",
        lambda m, x, n: (x.repeat_interleave(n, 1), m.repeat_interleave(n)),
        (3, 4),
        index((4,), 4),
        meta=False,
    ),
    row("arange", ranges("arange", [37], [0], [2, 40, 3], [5, -5, -2], [0, 1, 0.1], [2.5], [2**53, 2**53 + 3])),
    row("arange_dtypes", lambda m: [m.arange(1, 40, 3, dtype=each) for each in (m.uint8, m.bfloat16, m.float64)]),
    row("linspace", ranges("linspace", [0, 1, 37], [3, -2.5, 4], [1, 2, 1], [1, 2, 0])),
    row("linspace_integers", lambda m: m.linspace(-3.5, 10, 6, dtype=m.int64)),
    row("logspace", ranges("logspace", [-2, 2, 7], [0, 5, 6, 2])),
    row("eye", ranges("eye", [3], [2, 4], [4, 2], [0])),
    bad("bad_cat_sizes", lambda m, x, y: m.cat([x, y]), (2, 3), (2, 4)),
    bad("bad_cat_rank", lambda m, x, y: m.cat([x, y], 1), (2, 3), (2,)),
    bad("bad_cat_scalars", lambda m, x: m.cat([x, x]), ()),
    bad("bad_cat_dim", lambda m, x: m.cat([x, x], 2), (2, 3)),
    bad("bad_cat_nothing", lambda m: m.cat([])),
    bad("bad_cat_tensor", lambda m, x: m.cat(x), (2, 3)),
    bad("bad_stack_sizes", lambda m, x, y: m.stack([x, y]), (2, 3), (2, 4)),
    bad("bad_stack_number", lambda m, x: m.stack([x, 1.0]), ()),
    bad("bad_chunk", lambda m, x: x.chunk(0), (3,)),
    bad("bad_movedim", lambda m, x: x.movedim((0, 0), (0, 1)), (3, 4)),
    bad("bad_unflatten", lambda m, x: x.unflatten(0, (2, 2)), (3, 4)),
    bad("bad_as_strided", lambda m, x: x.as_strided((9, 9), (9, 1)), (3, 4)),
    bad("bad_as_strided_sign", lambda m, x: x.as_strided((2,), (-1,), 3), (3, 4)),
    bad("bad_view_dtype", lambda m, x: x.view(m.float64), (2, 3)),
    bad("bad_unfold", lambda m, x: x.unfold(0, 4, 1), (3,)),
    bad("bad_fold", lambda m, x: m.nn.functional.fold(x, 4, 2), (1, 4, 8)),
    bad("bad_pixel_shuffle", lambda m, x: m.pixel_shuffle(x, 2), (3, 2, 2)),
    bad("bad_pad_count", padded((1, 1, 1)), (3, 4)),
    bad("bad_pad_width", padded((4, 0), "reflect"), (3, 4)),
    bad("bad_pad_rank", padded((1, 1), "replicate"), (4,)),
    bad("bad_pad_mode", padded((1, 1), "mirror"), (3, 4)),
    bad("bad_pad_cut", padded((-3, -2)), (3, 4)),
    bad("bad_flip", lambda m, x: x.flip(0, 0), (3, 4)),
    bad("bad_repeat", lambda m, x: x.repeat(2), (3, 4)),
    bad("bad_repeat_counts", lambda m, n: m.repeat_interleave(n), index((3,), 0, -2)),
    bad("bad_tril", lambda m, x: x.tril(), (3,)),
    bad("bad_arange_sign", ranges("arange", [3, 0])),
    bad("bad_arange_step", ranges("arange", [0, 3, 0])),
    bad("bad_arange_infinite", ranges("arange", [float("inf")])),
    bad("bad_eye", ranges("eye", [-1])),
]
