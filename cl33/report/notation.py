"""Writes figures and users' text in the same way for messages and for tables."""

import re


def visible(text: str) -> str:
    """Escapes what could drive a terminal or a CI runner: control characters, and a leading ::."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return re.sub(r"^( *):(?=:)", r"\1\\x3a", text)


def figure_text(value: float, unit: str, like: str = "") -> str:
    """Writes a figure with enough digits to compare it with `like`, the expected figure."""
    decimals = max(map(len, re.findall(r"\.(\d+)", like)), default=0)
    if unit in ("count", "length") or (
        unit == "number" and value == round(value) and abs(value) < 1e15
    ):
        return f"{value:,.0f}"
    if unit in ("logits", "gap", "error"):
        return f"{value:.2g}"
    if unit == "number" or abs(value) >= 1e9:
        return f"{value:,.6g}"
    least = {"rate": 4, "bits": 3}.get(
        unit, 1 if abs(value) >= 100 else 2 if abs(value) >= 10 else 3
    )
    return f"{value:,.{max(least, min(decimals + 1, 6))}f}" + ("×" if unit == "ratio" else "")
