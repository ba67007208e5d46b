"""Text files, as people really save them."""

import codecs


def decode_text(content: bytes) -> str:
    """Takes UTF-8 or UTF-16 with a BOM, UTF-8 without one, or else Windows-1252, with any kind of line ending."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
