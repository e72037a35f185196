"""Cases for the readers of checkpoints."""

import collections
import contextlib
import functools
import gc
import io
import json
import shutil
import zipfile
import zlib
from pathlib import Path

import numpy as np

import braidflow as flow
from braidflow.distributed import checkpoint
from braidflow.serialization import FormatError, get_unsafe_globals_in_checkpoint
from braidflow.serialization.locations import UnavailableDevice
from tests.fuzzing.mutations import (
    COPIES,
    DEEP_TUPLE,
    DOUBLING_TUPLE,
    ENDLESS_TENSOR,
    called,
    damaged_bytes,
    damaged_json,
    damaged_pickle,
    pickled,
)

STORED = Path(__file__).parents[1] / "serialization" / "stored"


@functools.cache
def _saved(is_zipped, protocol):
    weight = flow.arange(6.0).reshape(2, 3)
    parameter, noted = flow.nn.Parameter(weight), weight.t()
    parameter.note = noted.note = "text"
    state = collections.OrderedDict(parameter=parameter, noted=noted, wide=weight.to(flow.uint16), b=b"b")
    state |= {"sparse": flow.sparse_coo_tensor([[1]], weight[:1], (4, 3)), "meta": weight.to("meta")}
    state |= {"plain": [{1}, {(1, 2): 1j}, collections.Counter("a"), weight.shape, weight.device]}
    state._metadata = {"": {"version": 1}}
    flow.save(state, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=is_zipped)
    return file.getvalue()


def _load(random, path):
    """A tensor that loads must lie within its storage."""
    loaded = flow.load(path, random.choice([None, None, "cpu", "meta"]))
    for each in loaded.values() if isinstance(loaded, dict) else ():
        if isinstance(each, flow.Tensor) and not each.is_sparse and each.numel():
            last = each.storage_offset() + sum((size - 1) * step for size, step in zip(each.shape, each.stride()))
            assert 0 <= last * each.element_size() < each.untyped_storage().nbytes()
        elif isinstance(each, flow.device):
            repr(each)


def _load_pickle(random, path):
    if random.random() < 0.2:
        with contextlib.suppress(FormatError):
            get_unsafe_globals_in_checkpoint(path)
    _load(random, path)


def zip_format(random, folder):
    content = _saved(True, random.choice([2, 2, 4]))
    if random.random() < 0.3:
        (folder / "a.pt").write_bytes(damaged_bytes(random, content))
    else:
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(folder / "a.pt", "w") as new:
            for name in old.namelist():
                new.writestr(name, damaged_pickle(random, old.read(name)) if "pkl" in name else old.read(name))
    _load_pickle(random, folder / "a.pt")


def older_format(random, folder):
    content = _saved(False, 2)
    # The starts of the pickles of the version, the machine, the object and the storages' keys.
    starts = [at for at in range(1, len(content)) if content.startswith(b".\x80\x02", at - 1)]
    start = random.choice([*starts, *[starts[2]] * 6])
    damage = damaged_bytes if random.random() < 0.3 else damaged_pickle
    (folder / "a.pt").write_bytes(content[:start] + damage(random, content[start:]))
    _load_pickle(random, folder / "a.pt")


def write_pickle(folder, steps, is_zipped=True):
    if is_zipped:
        with zipfile.ZipFile(folder / "a.pt", "w") as archive:
            archive.writestr("archive/data.pkl", steps + b".")
    else:
        head = b".\x80\x02".join(_saved(False, 2).split(b".\x80\x02")[:3])
        (folder / "a.pt").write_bytes(head + b"." + steps + b".].")
    return folder / "a.pt"


_KEYED = [b"}%bNs", b"(%bNd", b"\x8f(%b\x90", b"(%b\x91", called("builtins.set", b"(%bl")]
_KEYED += [called("collections.Counter", b"(%bl"), called("collections.OrderedDict", b"((%bNll")]
_PRINTED = [b"%b)R", called("torch.device", b"%b"), called("torch.serialization._get_layout", b"%b")]
_PRINTED += [called("_codecs.encode", pickled(""), b"%b"), called("torch._utils._rebuild_parameter", b"%bNN")]
EXPANDING = [
    *(use % key for use in _KEYED for key in (DEEP_TUPLE[:2000], DOUBLING_TUPLE)),
    *(use % DOUBLING_TUPLE for use in _PRINTED),
    _KEYED[0] % DEEP_TUPLE,
    ENDLESS_TENSOR + b"Q",
    COPIES,
]


def expanding(random, folder):
    """Not random: each case is one of the pickles above, in both formats."""
    with contextlib.suppress(FormatError):
        flow.load(write_pickle(folder, EXPANDING[random.number], False))
        return
    # The cap is for one load.
    gc.collect()
    flow.load(write_pickle(folder, EXPANDING[random.number]))


def safetensors(random, folder):
    path = folder / "a.safetensors"
    flow.save({"a": flow.ones(2, 3), "b": flow.ones(2, dtype=flow.bfloat16), "c": flow.ones(0, 2, 3)}, path)
    content = path.read_bytes()
    if random.random() < 0.3:
        content = damaged_bytes(random, content)
    else:
        end = 8 + int.from_bytes(content[:8], "little")
        header = damaged_json(random, json.loads(content[8:end])).encode()
        content = len(header).to_bytes(8, "little") + header + content[end:]
    path.write_bytes(content)
    _load(random, path)


def _damage_a_file(random, folder):
    path = random.choice(sorted(each for each in folder.rglob("*") if each.is_file()))
    if random.random() < 0.1:
        path.unlink()
    elif path.name == "meta" and random.random() < 0.7:
        sizes = random.choices([0, 0, 1, 2, 2**40, 2**62, 10**19 - 1], k=random.choice([1, 2, 3, 70]))
        path.write_text(f"shape {{ {' '.join(f'dim: {size}' for size in sizes)} }} data_type: kFloat")
        path.with_name("out").write_bytes(b"")
    else:
        path.write_bytes(damaged_bytes(random, path.read_bytes()))


def oneflow(random, folder):
    shutil.copytree(STORED / "oneflow-0.9-state-dict", folder, dirs_exist_ok=True)
    if random.random() < 0.4:
        _damage_a_file(random, folder)
    else:
        (folder / "pickled_data").write_bytes(damaged_pickle(random, (folder / "pickled_data").read_bytes()))
    _load_pickle(random, folder)


def write_index(folder, text):
    """With the checksum that these contents should have."""
    with contextlib.suppress(RecursionError):
        text = json.dumps(json.loads(text), separators=(",", ":"))
    head = f'"format":"braidflow sharded checkpoint","version":1,"checksum":{zlib.crc32(text.encode())}'
    (folder / "index.json").write_text(f'{{{head},"contents":{text}}}')


def training():
    model = flow.nn.Linear(2, 2)
    return {"model": model, "optimizer": flow.optim.Adam(model.parameters())}


def sharded(random, folder):
    state = {}
    if random.random() < 0.5:
        shutil.copytree(STORED / "sharded-1", folder, dirs_exist_ok=True)
    else:
        trained, state = training(), training()
        trained["model"](flow.ones(2)).sum().backward()
        trained["optimizer"].step()
        checkpoint.save(trained, checkpoint_id=folder)
    if random.random() < 0.15:
        _damage_a_file(random, folder)
    else:
        write_index(folder, damaged_json(random, json.loads((folder / "index.json").read_text())["contents"]))
    before = [each.detach().numpy().copy() for each in state["model"].parameters()] if state else []
    try:
        checkpoint.load(state, checkpoint_id=folder)
    except Exception:
        if before:
            np.testing.assert_equal([each.detach().numpy() for each in state["model"].parameters()], before)
        raise


def is_refusal(error):
    if isinstance(error, FormatError | UnavailableDevice):
        return True
    if isinstance(error, FileNotFoundError):
        return "shard" in str(error)
    # A sound checkpoint of another program.
    return type(error) in (RuntimeError, ValueError) and str(error).startswith("checkpoint.load: ")
