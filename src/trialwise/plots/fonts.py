"""Installed fonts for the characters that Matplotlib's default font lacks, such as Chinese or Thai."""

from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

# Matplotlib ships this font, which draws every character as a box.
_PLACEHOLDER_FAMILY = "Last Resort"
_REGULAR_WEIGHT = 400


@cache
def find_fallback_family(character: str) -> str | None:
    """Return an installed font family that has `character`: "" for the default font, and None if none has."""
    code = ord(character)
    if font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_char_index(code):
        return ""
    return next((family for family, path in _list_families() if code in _read_code_points(path)), None)


def list_fallback_families(text: str) -> list[str]:
    """Return the families that `text` needs besides the default."""
    return list(filter(None, dict.fromkeys(map(find_fallback_family, text.replace("\n", "")))))


def transliterate_missing_glyphs(text: str) -> str:
    """Romanise the characters that no installed font has, so that labels stay legible and distinct."""
    if text.isascii():
        return text
    from anyascii import anyascii

    return "".join(
        character if find_fallback_family(character) is not None else anyascii(character)
        for character in text
    )


@cache
def _list_families() -> list[tuple[str, str]]:
    """Return the name and the file of each family's most regular face, with sans-serif families first."""
    entries = sorted(
        font_manager.fontManager.ttflist,
        key=lambda entry: (
            "Sans" not in entry.name,
            entry.name,
            entry.style != "normal",
            abs(int(font_manager.weight_dict.get(str(entry.weight), entry.weight)) - _REGULAR_WEIGHT),
        ),
    )
    paths: dict[str, str] = {}
    for entry in entries:
        if not entry.name.startswith(_PLACEHOLDER_FAMILY):
            paths.setdefault(entry.name, entry.fname)
    return list(paths.items())


@cache
def _read_code_points(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except OSError, RuntimeError:  # Matplotlib's list of fonts is cached, and may name a removed file
        return frozenset()
