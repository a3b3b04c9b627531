"""Nodes that exist once: two with equal fields are the same object, so comparing and hashing them is instant."""

import itertools
import threading
import weakref
from typing import Any

serials = itertools.count()
_nodes: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        # As text, 0.0 differs from -0.0 and NaN equals itself.
        key = (cls, *(repr(field) if isinstance(field, float) else field for field in fields))
        with _lock:
            node = _nodes.get(key)
            if node is None:
                node = _nodes[key] = super().__call__(*fields)
                vars(node)["serial"] = next(serials)
        return node
