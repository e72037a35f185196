from tests.ops.table import sample


def change_slice(m, x, y):
    base = x * 1
    other = base.t()
    base.narrow(1, 1, 2).mul_(y)
    return base, other


SAMPLES = [
    sample("view", lambda m, x: x.view(6, -1), (2, 3, 4, 5)),
    sample("reshape", lambda m, x: x.reshape(2, 12, 5), (2, 3, 4, 5)),
    sample("flatten", lambda m, x: x.flatten(2), (2, 3, 4, 5)),
    sample("permute", lambda m, x: x.permute(2, 0, -1, 1), (2, 3, 4, 5)),
    sample("contiguous", lambda m, x: x.transpose(1, 3).contiguous(), (2, 19, 4, 35)),
    sample("channels_last", lambda m, x: x.contiguous(memory_format=m.channels_last), (2, 19, 4, 35)),
    sample("expand", lambda m, x: x.unsqueeze(1).expand(2, -1, 4, -1), (3, 5)),
    sample("squeeze", lambda m, x: (x.squeeze(), x.squeeze(1)), (3, 1, 5, 1)),
    sample("narrow", lambda m, x: x.narrow(1, 1, 2), (2, 3, 4)),
    sample("select", lambda m, x: x.select(1, -1), (2, 3, 4)),
    sample("split", lambda m, x: x.split(2, 1)[::2], (2, 5, 4)),
    sample("unbind", lambda m, x: x.unbind(1), (2, 5, 4)),
    sample("change_slice", change_slice, (3, 5), (2,)),
]
