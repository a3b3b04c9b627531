"""Recognising a matrix product in an einsum."""

from collections.abc import Sequence


def as_matmul(equation: str, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, list[int]]] | None:
    """For the left and the right factor of an equal `matmul`: which operand it is, and the order of its dimensions."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if len(shapes) != 2:
        return None
    terms = given.split(",")
    if not arrow:
        result = "..." * ("..." in given) + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    spans = [len(shape) - len(term) + 3 if "..." in term else 0 for term, shape in zip(terms, shapes)]
    *terms, result = (
        term.replace("...", "".join(chr(0x100 + dim) for dim in reversed(range(span))))
        for term, span in zip((*terms, result), (*spans, max(spans)))
    )
    summed = "".join(set("".join(terms)) - set(result))
    if len(summed) != 1 or len(result) < 2:
        return None
    for first, second in ((0, 1), (1, 0)):
        left, right = (result[:-1] + summed)[-len(terms[first]) :], (result[:-2] + summed + result[-1])
        wanted = [(first, left), (second, right[-len(terms[second]) :])]
        if all(len(labels) > 1 and sorted(labels) == sorted(terms[operand]) for operand, labels in wanted):
            if shapes[0][terms[0].index(summed)] != shapes[1][terms[1].index(summed)]:  # only einsum broadcasts it
                return None
            return [(operand, [terms[operand].index(label) for label in labels]) for operand, labels in wanted]
    return None
