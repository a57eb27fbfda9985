"""Seeded damage to a model: to its bytes, or to one field, which leaves it parseable and so reaches further."""

import copy
import math

import numpy as np
from google.protobuf.message import Message

INTEGERS = [
    0,
    0,
    1,
    1,
    -1,
    -1,
    2,
    3,
    4,
    5,
    7,
    -2,
    -9,
    33,
    255,
    4097,
    2**20,
    2**31 - 1,
    -(2**31),
    2**40,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-40, 1e-9, 1e9, 3e38, math.inf, -math.inf, math.nan]
UNINTERESTING = ("doc_string", "producer_name", "float_data", "double_data", "data")


def mutant(original, random):
    """The bytes of a damaged copy of a protobuf message or of a TFLite `Builder`."""
    model = copy.deepcopy(original)
    in_bytes = random.random() < 0.3
    for _ in range(0 if in_bytes else random.choice([1, 1, 2, 3])):
        (_damage_message if isinstance(model, Message) else _damage_tables)(model, random)
    data = model.SerializeToString(deterministic=True) if isinstance(model, Message) else model.bytes()
    return _damaged_bytes(data, random) if in_bytes else data


def damaged_array(array, random):
    array = array.copy()
    if array.size and array.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            number = np.array(random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)).astype(array.dtype)
        array.flat[random.randrange(array.size)] = number
    return array


def _damaged_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        place, kind = random.randrange(len(data) + 1), random.random()
        if kind < 0.1:
            del data[place : place + random.choice([1, 4, len(data)])]
        elif kind < 0.15:
            data[place:place] = random.randbytes(random.choice([1, 4]))
        elif place < len(data):
            data[place] = random.choice([0, 1, 127, 128, 255, data[place] ^ 1 << random.randrange(8)])
    return bytes(data)


def _other(item, texts, random):
    if isinstance(item, bool):
        return not item
    if isinstance(item, (int, np.integer)):
        return random.choice([int(item) + 1, int(item) - 1, random.randrange(24), *random.sample(INTEGERS, 3)])
    if isinstance(item, float):
        return random.choice(FLOATS)
    if isinstance(item, bytes) and item and len(item) % 4 == 0 and not item.isalpha():
        return damaged_array(
            np.frombuffer(item, "i4" if len(item) % 8 else random.choice(["i4", "i8"])), random
        ).tobytes()
    text = random.choice(texts)
    return text.encode() if isinstance(item, bytes) else text


def _damage_list(items, texts, random):
    place, kind = random.randrange(len(items)), random.random()
    if kind < 0.15:
        del items[place]
    elif kind < 0.3 or not isinstance(items[place], (int, float, str, bytes, np.integer)):
        items.append(items[place])
    else:
        items[place] = _other(items[place], texts, random)


def _damage_message(root, random):
    places, texts, messages = [], [""], [root]
    for message in messages:
        for field, content in message.ListFields():
            if hasattr(content, "keys"):
                messages += [content[key] for key in sorted(content)]
            elif field.message_type:
                messages += content if field.is_repeated else [content]
            elif field.type == field.TYPE_STRING:
                texts += content if field.is_repeated else [content]
            if field.name not in UNINTERESTING and not hasattr(content, "keys"):
                # A changed name is mostly just undefined, while a changed number reaches the kernels.
                places += [(message, field, content)] * (
                    1 if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) else 4
                )
    if not places:
        return
    message, field, content = random.choice(places)
    try:
        if field.is_repeated:
            _damage_list(content, texts, random)
        elif field.message_type:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, _other(content, texts, random))
    except ValueError:  # The field cannot hold that number.
        _damage_message(root, random)


def _damage_tables(builder, random):
    places, tables = [], [builder.model]
    for table in tables:
        for name, content in vars(table).items():
            tables += [item for item in (content if isinstance(content, list) else [content]) if hasattr(item, "Pack")]
            if isinstance(content, (int, float)) or (isinstance(content, (list, np.ndarray)) and len(content)):
                places.append((table, name, content))
    table, name, content = random.choice(places)
    setattr(table, name, changed := copy.copy(content))
    if isinstance(content, list):
        _damage_list(changed, [""], random)
    elif isinstance(content, np.ndarray):
        setattr(table, name, damaged_array(content if len(content) % 4 else content.view("i4"), random).view("u1"))
    else:
        setattr(table, name, _other(content, [""], random))
    try:
        builder.bytes()
    except (TypeError, OverflowError):  # The field cannot hold that number.
        setattr(table, name, content)
        _damage_tables(builder, random)
