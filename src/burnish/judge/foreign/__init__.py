"""Judging code that Burnish did not write.

The *examiner* is a trusted worker that holds the reference and makes the verdict. The candidate runs in a *cell*, a
sandboxed process of its own. Values pass between them through shared memory, and the cell answers only in JSON.
"""
