"""Copies of a JPEG or PNG with less metadata, for a sound picture that a flaw in its metadata keeps shut."""

from collections.abc import Iterator

PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
PNG_KINDS = dict.fromkeys([b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"], "pixels")
PNG_KINDS |= {b"eXIf": "orientation", b"iCCP": "profile"}
JPEG_KINDS = dict.fromkeys([*range(0xE0, 0xF0), 0xFE], "other")
JPEG_KINDS |= {0xE1: "orientation", 0xE2: "profile", 0xEE: "pixels"}  # Adobe's names the colour space.


def with_less_metadata(content: bytes) -> Iterator[bytes]:
    """What changes the picture is given up last."""
    parts = list(_png_parts(content) if content.startswith(PNG) else _jpeg_parts(content))
    tried = [content, b""]
    for kept in (["orientation", "profile"], ["orientation"], ["profile"], []):
        copy = b"".join(part for kind, part in parts if kind in ("pixels", *kept))
        if copy not in tried:
            tried.append(copy)
            yield copy


def _png_parts(content: bytes) -> Iterator[tuple[str, bytes]]:
    start = len(PNG)
    yield "pixels", PNG
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        yield PNG_KINDS.get(content[start + 4 : start + 8], "other"), content[start:end]
        start = end


def _jpeg_parts(content: bytes) -> Iterator[tuple[str, bytes]]:
    if not content.startswith(JPEG):
        return
    start = len(JPEG)
    yield "pixels", JPEG
    while start + 4 <= len(content) and content[start] == 0xFF and content[start + 1] != 0xDA:  # the scan
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        yield JPEG_KINDS.get(content[start + 1], "pixels"), content[start:end]
        start = end
    yield "pixels", content[start:]
