"""Two races that a compiler lets through, found by following every path of a Hopper kernel's machine code."""

import re

_WIDE = re.compile(r"\.(64|128|WIDE)\b|^CS2R|^LDSM.*\.([24])$|^HMMA")
_WORDS = {"64": 2, "WIDE": 2, "128": 4, "2": 2, "4": 4}


def _parse(sass):
    """Each instruction's condition, operation and operands, and the places of the labels."""
    code, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif found := re.match(r"\s*/\*\w+\*/\s*(@\S+)?\s*([A-Z]\S*)(.*);", line):
            code.append((found[1], found[2], found[3].strip().split(", ")))
    return code, labels


def _registers(operand, count):
    first = re.search(r"\bR(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()


def _written(operation, operands):
    if not re.fullmatch(r"R\d+", operands[0]):
        return frozenset()
    wide = _WIDE.search(operation)
    words = _WORDS.get(wide[1] or wide[2], 4 if operation.startswith("HMMA") else 2) if wide else 1
    return _registers(operands[0], words)


def _faults(sass, start, advance):
    """The instructions at which `advance`, which takes a state through one, gives None on some path."""
    (code, labels), seen, faults, paths = _parse(sass), set(), set(), [(0, start)]
    while paths:
        at, state = path = paths.pop()
        if path in seen or at == len(code):
            continue
        seen.add(path)
        condition, operation, operands = code[at]
        if (state := advance(state, operation, operands)) is None:
            faults.add(f"{at}: {operation} {', '.join(operands)}")
            continue
        if operation.startswith(("BRA", "BRX")):
            paths += [(labels[label], state) for label in re.findall(r"\.L\w+", " ".join(operands))]
        if condition or len(operands) > 1 or not operation.startswith(("BRA", "EXIT", "RET")):
            paths.append((at + 1, state))
    return sorted(faults)


def overwritten_operands(sass):
    """Writes to a register that a warp group's product may still be reading."""

    def advance(groups, operation, operands):
        if operation.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            return (*groups[-8:], frozenset()) if operands[-1] == "gsb0" else groups
        if operation.startswith("WARPGROUP.DEPBAR"):
            return groups[-1 - int(operands[1], 16) :]
        return None if _written(operation, operands) & frozenset().union(*groups) else groups

    return _faults(sass, (frozenset(),), advance)


def overtaken_loads(sass):
    """Where a buffer may be freed or refilled before a load from shared memory has its result.

    Loads end in order, so only the last one counts.
    """

    def advance(pending, operation, operands):
        if operation.startswith("LDS") and operands[0] != "RZ":
            return _written(operation, operands)
        if pending and (operation.endswith("ARRIVE.TRANS64.A1T0") or operation.startswith("UTMALDG")):
            return None
        width = 4 if "MMA" in operation or ".128" in operation else 1
        used = any(_registers(operand, width) & pending for operand in operands)
        return frozenset() if used or operation.startswith("MEMBAR") else pending

    return _faults(sass, frozenset(), advance)
