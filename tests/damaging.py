"""Ways to damage a file: as bytes, as JSON at any depth, or as tensors under a sound header."""

import json
import math

import torch
from hypothesis import strategies as st

ABSENT = "<absent>"  # as a value, it deletes its key
DEEP = {"<deep list>": "[" * 900 + "]" * 900, "<deep object>": '{"a":' * 900 + "1" + "}" * 900}
ODD_VALUES = [
    *(
        ABSENT,
        None,
        True,
        False,
        0,
        1,
        -1,
        3,
        0.5,
        10**9,
        2**63,
        10**400,
        1e300,
        math.inf,
        math.nan,
    ),
    *("", "x", "128", "\0", "\ud800", "x" * 3000, "../x.safetensors", "re:(", "re:(.*)*(.*)*x"),
    *([], [None], [[]], [0, 0], [-1, 10**30], [128.0, math.nan], ["x"], [{}], ["re:a{9999999999}"]),
    *({}, {"x": None}, {"x": []}, {"x": {"x": 1}}, {"": "x"}, *DEEP),
]
BITS = {"BOOL": 8, "U8": 8, "I8": 8, "F8_E4M3": 8, "F8_E5M2FNUZ": 8, "F8_E8M0": 8, "F4": 4}
BITS |= {"U16": 16, "BF16": 16, "F16": 16, "I32": 32, "F32": 32, "I64": 64, "F64": 64, "C64": 64}
BITS |= {"F6_E2M3": 6}
ODD_SHAPES = [
    *([], [0], [1], [2], [1, 1], [2, 2], [2, 2, 16], [1] * 5, [1] * 100, [0, 0], [0, 32], [32, 0]),
    *([0, 0, 0], [0, 2**40], [2**40, 0], [2**30, 0, 0], [0, 2**63], [0, 2**62, 2**62], [2, 0, 16]),
]
ODD_BYTES = [0x00, 0x01, 0x7F, 0x80, 0xFF]


def paths_in(value, path=()):
    steps = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    return [found for s in steps for found in [(*path, s), *paths_in(value[s], (*path, s))]]


def with_value(text, path, value):
    """The JSON `text`, with `value` at `path`."""
    holder = whole = json.loads(text)
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = value
    if value == ABSENT:
        del holder[path[-1]]
    text = json.dumps(whole)
    return (text.replace(f'"{value}"', DEEP[value]) if str(value) in DEEP else text).encode()


def damaged_json(text):
    paths = st.sampled_from(paths_in(json.loads(text)))
    return st.builds(with_value, st.just(text), paths, st.sampled_from(ODD_VALUES))


def damaged_bytes(data, end=None):
    """Cut off, with a bit flipped, or with junk put in, before `end`."""
    places = st.integers(0, (end or len(data)) - 1)

    def flipped(at, bit):
        return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]

    def spliced(at, junk):
        return data[:at] + junk + data[at + 1 :]

    return (
        places.map(lambda at: data[:at])
        | st.builds(flipped, places, st.integers(0, 7))
        | st.builds(spliced, places, st.binary(max_size=4))
    )


def split(data):
    """A safetensors file's header, and what follows it."""
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], data[end:]


def joined(header, body):
    return len(header).to_bytes(8, "little") + header + body


def names_in(data):
    return [name for name in json.loads(split(data)[0]) if name != "__metadata__"]


def with_tensor(data, target, name=None, dtype=None, shape=None, fill=None):
    """A sound safetensors file in which `target` is changed. Its bytes repeat to fit."""
    header, body = split(data)
    listed, rebuilt = json.loads(header), b""
    for key in names_in(data):
        entry = listed[key]
        held = body[slice(*entry["data_offsets"])]
        if key == target:
            entry["dtype"] = dtype or entry["dtype"]
            entry["shape"] = entry["shape"] if shape is None else shape
            size = math.prod(entry["shape"]) * BITS[entry["dtype"]] // 8
            held = held if fill is None and held else bytes([fill or 0])
            held = (held * (size // len(held) + 1))[:size]
            if name is not None:
                del listed[key]
                if name == ABSENT:
                    continue
                listed[name.format(key)] = entry
        entry["data_offsets"] = [len(rebuilt), len(rebuilt) + len(held)]
        rebuilt += held
    return joined(json.dumps(listed).encode(), rebuilt)


ODD_NAMES = [ABSENT, "", ".", "weight", "{}_scale", "{}_blocks", "x.{}", "{}" + ".9" * 3000]
TENSOR_CHANGES = [
    *({"name": name} for name in ODD_NAMES),
    *({"dtype": dtype} for dtype in BITS),
    *({"shape": shape} for shape in ODD_SHAPES),
    *({"fill": byte} for byte in ODD_BYTES),
]


def damaged_safetensors(data):
    header, body = split(data)
    changes = st.lists(st.sampled_from(TENSOR_CHANGES), min_size=1, max_size=2)

    def changed(target, changes):
        return with_tensor(data, target, **changes[0] | changes[-1])

    return (
        damaged_bytes(data, len(header) + 8)
        | damaged_bytes(data)
        | damaged_json(header).map(lambda text: joined(text, body))
        | st.builds(changed, st.sampled_from(names_in(data)), changes)
    )


def odd_entries(tensor):
    """What a state dict may hold in place of `tensor`."""
    return [
        *(ABSENT, None, 1, "x", [1], tensor.numpy(force=True) if tensor.itemsize != 2 else {}),
        *(tensor.to(dtype) for dtype in (torch.bool, torch.int8, torch.float32, torch.int64)),
        *(tensor.flatten()[:-1], tensor[None], tensor.new_zeros(0), tensor.new_zeros(())),
        *(
            tensor.to("meta"),
            tensor.to_sparse(),
            torch.zeros_like(tensor),
            tensor.clone().fill_(-1),
        ),
        tensor.new_zeros(10**5),
    ]
