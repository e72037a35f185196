"""Ways to damage bytes, JSON, pickles and protocol buffers. Each takes a `random.Random` first."""

import copy
import json
import math
import pickle
import pickletools

INTEGERS = [0, 1, 2, 3, 5, 65, -1, -2, -100, 2**31 - 1, -(2**31), 2**33, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e30, 1e-30, math.inf, math.nan]
TEXTS = ["", " ", "x", "..", "../x", "/", "a\0b", "é", "0", "-1", "float32", "cpu", "[", "9" * 5000, "a" * 300]


def damaged_bytes(random, content):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 4])):
        at, length = random.randrange(len(content) + 1), random.choice([1, 2, 4, 8])
        match random.randrange(8):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + length]
            case 2:
                content[at:at] = random.randbytes(length)
            case 3 | 4:
                content[at : at + length] = random.choice(INTEGERS).to_bytes(8, "little", signed=True)[:length]
            case _:
                content[at : at + 1] = [each ^ 1 << random.randrange(8) for each in content[at : at + 1]]
    return bytes(content)


def _places(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])


def damaged_json(random, value):
    """As text, which may be nested more deeply than Python can write."""
    root = [copy.deepcopy(value)]
    for _ in range(random.choice([1, 1, 2])):
        places = list(_places(root))
        (container, key), (other, other_key) = random.choice(places), random.choice(places)
        old = container[key]
        match random.randrange(8):
            case 0 if container is not root:
                del container[key]
            case 1 if isinstance(old, list):
                old *= random.choice([2, 70, 300])
            case 2:
                container[key] = copy.deepcopy(other[other_key])
            case 3 if isinstance(old, dict):
                old[random.choice(TEXTS)] = old.pop(random.choice([*old, None]), None)
            case 4 | 5 | 6 if type(old) in (int, str):
                container[key] = random.choice([*INTEGERS, 10**400] if type(old) is int else [*TEXTS, "\ud800"])
            case _:
                container[key] = random.choice([None, True, [], {}, [old], "DEEP", "DEEP", -1, "x", *FLOATS[-3:]])
    opening, closing = random.choice([("[", "]"), ('{"list":[', "]}")])
    depth = random.choice([100, 400, 480, 900, 100_000])
    return json.dumps(root[0], separators=(",", ":")).replace('"DEEP"', f"{opening * depth}0{closing * depth}", 3)


def pickled(value):
    """The steps that push one value."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def called(name, *arguments):
    module, _, name = name.rpartition(".")
    return f"c{module}\n{name}\n(".encode() + b"".join(arguments) + b"tR"


KEEP, KEPT = pickle.LONG_BINPUT + b"\xff\xff\xff\0", pickle.LONG_BINGET + b"\xff\xff\xff\0"
DEEP_TUPLE = pickle.NONE + pickle.TUPLE1 * 300_000
# It has 2^60 leaves.
DOUBLING_TUPLE = pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 60
CYCLIC_LIST = pickle.EMPTY_LIST + pickle.DUP + pickle.APPEND
ENDLESS_TENSOR = called(
    "torch._utils._rebuild_meta_tensor_no_storage", b"ctorch\nint64\n", *map(pickled, [(2**40,), (0,), False])
)
COPIES = pickled([*range(20_000)]) + KEEP + b"0(" + called("builtins.set", KEPT) * 5000 + b"l"
_CALLABLE = ["builtins.set", "builtins.frozenset", "builtins.bytearray", "builtins.complex", "collections.Counter"]
_CALLABLE += ["collections.OrderedDict", "torch.Size", "torch.device", "torch.serialization._get_layout"]


def _pickled_oddity(random):
    plain = pickled(random.choice([*INTEGERS, *TEXTS, *FLOATS, None, True, (), [], {}, (2**40, 2**40), (1,) * 70]))
    recalled = pickle.BINGET + bytes([random.randrange(60)])
    steps = random.choices(
        [plain, recalled, DOUBLING_TUPLE, ENDLESS_TENSOR, CYCLIC_LIST, DEEP_TUPLE, COPIES], [60, 60, 25, 25, 10, 1, 1]
    )[0]
    for _ in range(random.choice([0, 0, 0, 1, 2])):
        wrapped = [b"(%bt", b"(%bl", b"(%bNd", b"(%b\x91", b"%bQ", called(random.choice(_CALLABLE), b"%b")]
        steps = random.choice(wrapped) % steps
    return steps


def damaged_pickle(random, content):
    """Most changes put another value on the stack in place of one, so that the later steps still run."""
    found = list(pickletools.genops(content))
    starts = [start for _, _, start in found]
    steps = [content[start:stop] for start, stop in zip(starts, [*starts[1:], starts[-1] + 1])]
    pushing = [at for at, (opcode, _, _) in enumerate(found) if opcode.stack_after and opcode.name != "MARK"]
    for _ in range(random.choice([1, 1, 2])):
        at = random.choice(pushing)
        match random.randrange(8):
            case 0:
                steps[random.randrange(len(steps))] = random.choice([b"", random.choice(steps)])
            case 1:
                steps[at] += _pickled_oddity(random) + random.choice([pickle.BUILD, pickle.APPEND, b"Ns"])
            case 2:
                steps[at] = damaged_bytes(random, steps[at])
            case _:
                steps[at] += pickle.POP + _pickled_oddity(random)
    return b"".join(steps) + content[starts[-1] + 1 :]


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(each)


def _scalar(random, field, words):
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        text = random.choice(random.choice([words, words, TEXTS]))
        return text if field.type == field.TYPE_STRING else text.encode()
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return random.choice(FLOATS)
    return random.choice(INTEGERS if field.type == field.TYPE_INT64 else range(18))


def damage_message(random, root, words):
    """In place. Strings mostly become one of `words`, which rewires a graph."""
    for _ in range(random.choice([1, 1, 2])):
        messages = list(_messages(root))
        message = random.choice(messages)
        present = [field for field, _ in message.ListFields()]
        field = random.choice(present if present and random.random() < 0.9 else message.DESCRIPTOR.fields)
        value = getattr(message, field.name)
        if random.random() < 0.1:
            message.ClearField(field.name)
        elif hasattr(value, "extend"):
            at = random.randrange(len(value) + 1)
            if at < len(value) and random.random() < 0.3:
                del value[at]
            elif field.message_type:
                value.extend([copy.deepcopy(value[at])] * random.choice([1, 70])) if at < len(value) else value.add()
            else:
                value[at : at + 1] = [_scalar(random, field, words)]
        elif field.message_type:
            alike = [each for each in messages if type(each) is type(value)]
            value.CopyFrom(copy.deepcopy(random.choice([*alike, type(value)()])))
        else:
            setattr(message, field.name, _scalar(random, field, words))
