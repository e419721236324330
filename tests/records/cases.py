"""Random Examples, spelt in every way that protobuf allows and many that it does not, and the checks run on them.

The property tests and scripts/fuzz_records.py share these. Nothing here uses the product's own encoder.
"""

import gzip
import struct
import zlib
from itertools import pairwise
from unittest import mock

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorferry.formats.schemas import message_class
from tensorferry.records import FeatureList, FixedLen, Ragged, RecordError, TruncatedError, VarLen, read_records
from tensorferry.records.decode.batches import BatchDecoder
from tensorferry.records.engine.pipeline import Cut, decode, job_of
from tensorferry.records.files import scanning
from tensorferry.records.files.blocks import Block, frame_bytes_of
from tensorferry.records.files.gathering import Gathering, Shelf
from tensorferry.records.files.offsets import Offsets, _walk_headers
from tensorferry.records.native import _core

DTYPES = {"bytes_list": "bytes", "float_list": "float32", "int64_list": "int64"}
NAMES = ["a", "b", "", "eight___", "nine_____", "naïve", "image/object/bbox/xmin", "image/object/bbox/ymin", "n" * 130]


def frame(payload):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def varint(value, padding=0):
    septets = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)] + [0] * padding
    return bytes(septet | 0x80 for septet in septets[:-1]) + bytes(septets[-1:])


def field(number, body, padding=0):
    return varint(number << 3 | 2) + varint(len(body), padding) + body


class Speller:
    """Writes messages. `oddness` is the chance of each departure from how protobuf itself would write them."""

    def __init__(self, random, oddness):
        self.random = random
        self.oddness = oddness
        self.usual = {name: (random.randint(1, 3), random.choice([1, 1, 1, 2, 40])) for name in NAMES}
        self.names = random.sample(NAMES, random.randint(1, 5))

    def odd(self):
        return self.random.random() < self.oddness

    def field(self, number, body):
        return field(number, body, padding=self.odd())

    def unknown(self):
        if not self.odd():
            return b""
        tag = self.random.choice([1, 2, 3, 4, 1000]) << 3
        group = varint(tag | 3) + self.unknown() + varint(tag | 4)
        return self.random.choice([field(9, b"\xff\xff"), varint(tag) + varint(300), varint(tag | 1) + bytes(8), group])

    def join(self, parts):
        return b"".join(self.unknown() + part for part in parts) + self.unknown()

    def split(self, number, parts):
        """One field, or several that protobuf will merge."""
        cut = self.random.randint(0, len(parts))
        runs = [parts[:cut], parts[cut:]] if self.odd() else [parts]
        return [self.field(number, self.join(run)) for run in runs]

    def feature(self, name):
        kind, count = self.usual[name]
        kind = self.random.randint(0, 3) if self.odd() else kind
        count = self.random.randint(0, 3) if self.odd() else count
        if kind == 0:
            return []
        if kind == 1:
            parts = [self.field(1, self.random.randbytes(self.random.choice([0, 1, 4, 200]))) for _ in range(count)]
        else:
            bits = self.random.choice([7, 16, 28, 56, 64])
            numbers = [
                self.random.randbytes(4) if kind == 2 else varint(self.random.getrandbits(bits)) for _ in range(count)
            ]
            unpacked = [(b"\x0d" if kind == 2 else b"\x08") + number for number in numbers]
            parts = unpacked if self.odd() else [self.field(1, b"".join(numbers))]
        return self.split(kind, parts) + (self.feature(name) if self.odd() else [])

    def entry(self, name, is_list):
        if is_list:
            value = [self.field(1, self.join(self.feature(name))) for _ in range(self.random.randint(0, 3))]
        else:
            value = self.feature(name)
        parts = [self.field(1, name.encode()), *self.split(2, value)]
        if self.odd():
            parts = self.random.choices([*parts, self.field(1, b"a")], k=self.random.randint(0, 3))
        return self.field(1, b"".join(parts))

    def message(self):
        maps = []
        for number in (1, 2):
            names = self.random.choices(NAMES, k=self.random.randint(0, 6)) if self.odd() else self.names
            maps += self.split(number, [self.entry(name, number == 2) for name in names])
        return self.join(maps)


def mutate(random, data):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at, size = random.randint(0, len(data)), random.choice([1, 1, 1, 2, 9])
        old = data[at : at + 1] or b"\0"
        changes = [b"", random.randbytes(size), b"\xff" * size, bytes([old[0] ^ 1 << random.randrange(8)])]
        data[at : at + random.choice([0, size, size, size])] = random.choice(changes)
    return bytes(data[: random.randint(0, len(data))] if random.random() < 0.1 else data)


def block_of(records):
    data = np.frombuffer(b"".join(map(frame, records)), np.uint8).copy()
    rows, size = _core.split_frames(data, 0, 0, 0, _core.Pool())
    assert (len(rows), size) == (len(records), len(data))
    return Block(data, rows, ["memory"])


def comparable(values):
    """A list in which NaN equals NaN, and -0.0 is not 0.0."""
    values = values.ravel().tolist() if isinstance(values, np.ndarray) else list(values)
    return [repr(value) if isinstance(value, float) else value for value in values]


def from_protobuf(feature):
    kind = feature.WhichOneof("kind")
    return (DTYPES[kind], comparable(getattr(feature, kind).value)) if kind else (None, [])


def from_core(array):
    return (None, []) if array is None else (array.dtype.name.replace("object", "bytes"), comparable(array))


def parse_with_protobuf(record):
    """The context and feature lists; None if the record is malformed; False where we knowingly differ from upb."""
    try:
        message = message_class("SequenceExample").FromString(record)
    except DecodeError as error:
        return False if "UTF-8" in str(error) else None
    # upb drops a map entry that has an unknown field in it. protobuf's other parsers keep it, and so do we.
    for part in (message.context, message.feature_lists):
        if any((unknown.field_number, unknown.wire_type) == (1, 2) for unknown in UnknownFieldSet(part)):
            return False
    lists = message.feature_lists.feature_list
    return (
        {name: from_protobuf(feature) for name, feature in message.context.feature.items()},
        {name: [from_protobuf(step) for step in steps.feature] for name, steps in lists.items()},
    )


def parse_with_core(record):
    try:
        context, lists = _core.ExampleParser(kindless_as_none=True).sequence_example(record)
    except _core.MalformedError:
        return None
    return (
        {name: from_core(values) for name, values in context.items()},
        {name: [from_core(step) for step in steps] for name, steps in lists.items()},
    )


def check_messages(random):
    """One record at a time agrees with protobuf, and batches agree with one record at a time."""
    speller = Speller(random, random.choice([0, 0.01, 0.05, 0.3]))
    records = [speller.message() for _ in range(random.randint(1, 4))]
    if random.random() < 0.5:
        records[-1] = mutate(random, records[-1])
    parsed = [parse_with_core(record) for record in records]
    for record, ours in zip(records, parsed, strict=True):
        theirs = parse_with_protobuf(record)
        assert theirs is False or ours == theirs, record

    if None not in parsed:
        check_tagged_columns(random, records, parsed)
    spec = random_spec(random, speller)
    decoder = BatchDecoder(scanning.Source([]), spec)
    parts = decode(decoder, job_of([block_of(records)], [Cut(len(records))]), decoder.padding())
    batch, good, fault = parts[0].values, parts[0].size, parts[0].fault
    for index, example in enumerate(parsed):
        if example is None:  # A batch looks only inside the features that it was asked for.
            return
        expected = expected_row(spec, *example)
        if expected is None:
            assert (good, fault.record) == (index, index), records[index]
            return
        assert good > index, fault
        assert {key: row_of(batch[key], spec[key], index) for key in spec} == expected, records[index]
    assert fault is None


def check_tagged_columns(random, records, parsed):
    """The form that Arrow takes: bytes end to end, and each cell with its kind, whatever kind was wanted."""
    keys = sorted({(name, bool(is_list)) for maps in parsed for is_list in (0, 1) for name in maps[is_list]})
    wanted = [random.choice(list(DTYPES.values())) for _ in keys]
    layouts = tuple(
        (name.encode("utf-8", "surrogateescape"), dtype, None, is_list, b"")
        for (name, is_list), dtype in zip(keys, wanted, strict=True)
    )
    _, columns, fault = _core.decode_columns([block_of(records)], layouts, True, _core.Pool(), True, True)
    assert fault is None
    for (name, is_list), dtype, (values, offsets, _, kinds) in zip(keys, wanted, columns, strict=True):
        if dtype == "bytes":
            values = np.fromiter((row.tobytes() for row in Ragged(*values).rows()), object)
        steps = [maps[1].get(name, []) if is_list else [maps[0].get(name, (None, []))] for maps in parsed]
        cells = [cell for row in steps for cell in row]
        assert [[None, *DTYPES.values()][kind] for kind in kinds] == [found for found, _ in cells]
        expected = [content if found == dtype else [] for found, content in cells]
        assert [comparable(row) for row in Ragged(values, offsets).rows()] == expected


def random_spec(random, speller):
    spec = {}
    for name in random.sample(speller.names, random.randint(1, len(speller.names))):
        kind, count = speller.usual[name]
        dtype = list(DTYPES.values())[kind - 1]
        cells = [VarLen(dtype), FixedLen((count,), dtype), FixedLen((count,), dtype, b"x" if kind == 1 else 7)]
        spec[name] = random.choice(cells)
        if name and random.random() < 0.5:
            spec[f"list of {name}"] = FeatureList(random.choice(cells), name=name)
    return spec


def expected_row(spec, context, lists):
    """None if the record does not fit."""

    def cell(feature, dtype, values):
        if dtype is None and isinstance(feature, FixedLen) and feature.default is not None:
            return comparable([7.0 if feature.dtype == "float32" else feature.default] * feature.shape[0])
        fits = dtype in (None, feature.dtype) and (isinstance(feature, VarLen) or (len(values),) == feature.shape)
        return values if fits else None

    row = {}
    for key, feature in spec.items():
        if isinstance(feature, FeatureList):
            steps = [cell(feature.step, *step) for step in lists.get(feature.name, [])]
            row[key] = None if None in steps else steps
        else:
            row[key] = cell(feature, *context.get(key, (None, [])))
    return None if None in row.values() else row


def row_of(batch, feature, index):
    if isinstance(feature, FeatureList):
        return [comparable(step) for step in batch.rows()[index]]
    return comparable(batch[index] if isinstance(feature, FixedLen) else batch.rows()[index])


def check_varints(random):
    """Long packed runs, which is where the vector code works."""
    widths = random.sample([1, 7, 8, 14, 15, 21, 22, 28, 29, 35, 56, 57, 63, 64], random.randint(1, 3))
    numbers = [random.getrandbits(random.choice(widths)) for _ in range(random.randint(0, 150))]
    packed = b"".join(map(varint, numbers))
    if random.random() < 0.3:
        packed = mutate(random, packed)
    record = field(1, field(1, field(1, b"x") + field(2, field(3, field(1, packed)))))
    assert parse_with_core(record) == parse_with_protobuf(record), record


def check_long_floats(random):
    """Runs long enough to be summed as they are copied, in one piece or several."""
    runs = [random.randbytes(4 * random.randint(200, 700)) for _ in range(random.randint(1, 3))]
    record = field(1, field(1, field(1, b"x") + field(2, field(2, b"".join(field(1, run) for run in runs)))))
    good = block_of([record])
    block = Block(good.data.copy(), good.rows, good.paths)
    if is_damaged := random.random() < 0.5:
        block.data[random.randrange(12, len(block.data))] ^= 1 << random.randrange(8)
    _, (column,), fault = _core.decode_columns([block], ((b"x", "float32", None, False, b""),), False, _core.Pool())
    assert (column[0].tobytes(), fault and fault[0]) == ((b"", "checksum") if is_damaged else (b"".join(runs), None))


def check_gathering(random, path, records, before):
    """By offsets from before the damage or after it, a record is its true self, or fails its checksum, or is gone."""
    known = np.cumsum([0, *(len(record) + 16 for record in records)])
    for edges in (known, _walk_headers(str(path), None)):
        found = Offsets([str(path)], [edges], [0])
        items = np.array([random.randrange(len(found)) for _ in range(random.randint(0, 2 * len(found)))], np.int64)
        rows, cuts = found.locate(items), random.sample(range(1, len(items)), len(items) // 4)
        spans = list(pairwise([0, *sorted(cuts), len(items)]))
        shelves = [Shelf(stop - start, frame_bytes_of(rows[start:stop])) for start, stop in spans]
        gathering = Gathering(found, items.copy(), rows, _core.Pool(), shelves)
        try:
            shelved = [gathering.block(*span) for span in spans]
        except TruncatedError:
            assert edges is known and path.stat().st_size < len(before)
            continue
        singles = [block[index : index + 1] for block in shelved for index in range(len(block))]
        for single, item in zip(singles, items, strict=True):
            stored = path.read_bytes()[edges[item] : edges[item + 1]]
            expected = [stored[12:-4]] if frame(stored[12:-4]) == stored else []
            assert _core.payloads(single.intact_part()[0]) == expected


def check_damaged_file(random, path):
    """Whatever befalls a file, only true records come out, in order, and a loss is never silent."""
    records = [random.randbytes(random.choice([4, 30, 300, 5000]) + i) for i in range(random.randint(1, 12))]
    content = b"".join(map(frame, records))
    compress = random.choice([bytes, bytes, gzip.compress, zlib.compress])
    in_stream = compress is not bytes and random.random() < 0.5
    stored = mutate(random, compress(content)) if in_stream else compress(mutate(random, content))
    path.write_bytes(stored)
    cut_between_records = any(
        not stored or inflated(stored, compress) == b"".join(map(frame, records[:count]))
        for count in range(len(records))
    )

    strict, faults, skipped = [], [], []
    with mock.patch.object(scanning, "BLOCK_SIZE", random.choice([64, 1000, 8000, 1 << 20])):
        try:
            strict.extend(read_records(path))
        except RecordError as error:
            faults.append(error)
        lenient = list(read_records(path, on_damage=skipped.append))

    if compress is bytes:
        check_gathering(random, path, records, content)
    assert strict == records[: len(strict)]
    assert faults or strict == records or cut_between_records
    assert lenient[: len(strict)] == strict
    assert set(lenient) <= set(records)
    # A damaged deflate stream can point back at whole earlier records, and so repeat them.
    assert in_stream or lenient == [record for record in records if record in lenient]
    assert [(error.record, error.offset) for error in skipped[:1]] == [(error.record, error.offset) for error in faults]
    assert all(error.record == len(strict) for error in faults)


def inflated(stored, compress):
    try:
        return stored if compress is bytes else zlib.decompress(stored, wbits=47)
    except zlib.error:
        return None


def until_error(items, kind=RecordError):
    """What an iterator gives before it raises, which it must, and the error."""
    given = []
    try:
        given.extend(items)
    except kind as error:
        return given, error
    raise AssertionError(f"No {kind.__name__} after {len(given)} items.")
