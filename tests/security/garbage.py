"""Seeded messages that are valid but absurd, and bytes that are not even that."""

import json
import random

from google.protobuf.descriptor import FieldDescriptor as Field

DIGEST = "sha256:" + "ab" * 32
#: Few, so that one call's sandbox or container turns up in the next.
IDS = ("a" * 64, "b" * 64, "c", "")
TEXTS = (
    *(
        "",
        " ",
        "web",
        "default",
        "api",
        "x" * 70_000,
        "\x00",
        "a\nb",
        "\x1b[2J",
        "[/bold]",
        "%s{0}",
        "\u202e😀",
    ),
    *("/", "../..", ":", "@", "a/b:c@d", "://?#", "*", "registry.example/app:1", "sha256:", DIGEST),
    *("content", "ingests", "snapshots/", f"layer-{DIGEST}", "k8s.io", "/tasks/exit", "containerd"),
    *("io.kubernetes.pod.name", "io.kubernetes.pod.uid", "io.kubernetes.container.name"),
    *("kubernetes.io/config.source", "io.containerd.cri.runtime-handler", "memory.max"),
)
_SIGNED = (0, 1, 2, -1, -2, 1000, 100_000, 2**31 - 1, -(2**31))
NUMBERS = {
    Field.CPPTYPE_BOOL: (False, True),
    Field.CPPTYPE_DOUBLE: (0.0, 1.5, -1.0, 1e308, float("inf"), float("nan")),
    Field.CPPTYPE_ENUM: (0, 1, 2, 3, 99, -1),
    Field.CPPTYPE_INT32: _SIGNED,
    Field.CPPTYPE_UINT32: (0, 1, 2**32 - 1),
    Field.CPPTYPE_INT64: (*_SIGNED, 2**62, 2**63 - 1, -(2**63)),
    Field.CPPTYPE_UINT64: (0, 1, 2**30, 2**64 - 1),
}
JSON_VALUES = (
    None,
    True,
    -1,
    1.5,
    10**30,
    float("nan"),
    "",
    "\ud800",
    DIGEST,
    [],
    [[]],
    [None],
    {},
    {"": {}},
)


class Garbage(random.Random):
    def message(self, kind):
        """The bytes of a `kind`: two in three decode."""
        data = self._fill(kind()).SerializeToString()
        return self.mangle(data) if self.random() < 1 / 3 else data

    def mangle(self, data):
        at, noise = self.randint(0, len(data)), self.randbytes(self.randint(1, 8))
        return self.choice(
            (
                data[:at],
                data[:at] + noise + data[at + len(noise) :],
                data + data,
                data.replace(b"a", b"\xff"),  # no longer UTF-8
                data + b"\x0a\xff\xff\xff\xff\x07",  # a field of 2 GiB
                b"\x08\x01" + data,  # the first field, as a number
                b"\x7b" * 500,  # groups within groups
                noise,
            )
        )

    def json(self, data):
        """A JSON document with one value replaced or removed, or its bytes mangled."""
        if self.random() < 0.2:
            return self.choice((self.mangle(data), b"[" * 60_000, b'{"layers":' + b"9" * 5000 + b"}"))
        document = json.loads(data)
        parent, key = self.choice(list(_places(document)))
        if self.random() < 0.2:
            del parent[key]
        else:
            parent[key] = self.choice(JSON_VALUES)
        return json.dumps(document).encode()

    def _fill(self, message):
        for field in message.DESCRIPTOR.fields:
            if self.random() < 0.15:
                continue
            value = getattr(message, field.name)
            if field.message_type and field.message_type.GetOptions().map_entry:
                value.update({self.choice(TEXTS): self.choice(TEXTS) for _ in range(self.randint(0, 3))})
            elif field.is_repeated:
                for _ in range(self.randint(0, 3)):
                    self._fill(value.add()) if field.message_type else value.append(self._scalar(field))
            elif field.message_type:
                self._fill(value)
            else:
                setattr(message, field.name, self._scalar(field))
        return message

    def _scalar(self, field):
        if field.type == Field.TYPE_BYTES:
            return self.randbytes(self.randint(0, 40))
        if field.type == Field.TYPE_STRING:
            return self.choice(IDS if field.name.endswith("id") and self.random() < 0.9 else TEXTS)
        return self.choice(NUMBERS[field.cpp_type])


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])
