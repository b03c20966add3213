"""Older formats, brought up to date in memory. Files are rewritten only when a bundle is next changed."""

import math
from typing import Any

Content = dict[str, Any]


def factor_from_1(factor: Content) -> Content:
    """Format 1 cut a `bounded` factor at its span, physical or not. Limits one float64 step outside
    the span serve the same float32 numbers, and leave the ends there marked open."""
    factor = dict(factor)
    if factor.pop("bounded"):
        low, high = factor["span"]
        factor["limits"] = (math.nextafter(low, -math.inf), math.nextafter(high, math.inf))
    return factor


def encoder_from_1(spec: Content) -> Content:
    spec = dict(spec)
    side = spec.pop("size")
    return spec | {"width": side, "height": side}


def _manifest_from_1(content: Content) -> Content:
    """Its promise names no camera variation, so the bundle keeps its own mix."""
    content = dict(content)
    sizes = content.pop("sizes")
    rules = content["preprocessing"]
    networks = content["networks"]
    return content | {
        "format": 2,
        "preprocessing": {"width": rules["size"], "height": rules["size"], "mask": rules["mask"]},
        "outputs": {name: sizes[name] for name in ("summary", "features")},
        "generator": {name: sizes[name] for name in ("z", "styles", "resolution")},
        "networks": networks | {"encoder": encoder_from_1(networks["encoder"])},
        "factors": [factor_from_1(factor) for factor in content["factors"]],
    }


def migrated_manifest(content: Content) -> Content:
    """Format 3 only adds keys to format 2, and their defaults say what that format did."""
    if content["format"] == 1:
        content = _manifest_from_1(content)
    if content["format"] == 2:
        content = content | {"format": 3}
    return content
