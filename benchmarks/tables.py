"""Markdown tables, and the numbers in them."""

import re
import textwrap
from statistics import median


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(escaped(cell) for cell in cells) + " |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def escaped(text):
    return re.sub(r"[\\`*<>\[\]|&$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(text).split()))


def wrapped(title, inches):
    """A chart's title in lines that fit. Unlike matplotlib's own wrapping, this breaks a long name too."""
    return textwrap.fill(title, int(8 * inches))


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def spread(samples):
    return f"{number(median(samples))} ({number(min(samples))} to {number(max(samples))})"


def interval(estimate, digits=1):
    return "" if estimate is None else "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(*estimate, n=digits)


def grouped(rows, *keys):
    groups = {}
    for row in rows:
        if all(key in row for key in keys):
            groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups
