"""Two tools, in both of the forms that people write."""

_ROOM = {"properties": {"room": {"$ref": "#/$defs/r"}}, "required": ["room"], "additionalProperties": False}
_ROOM["$defs"] = {"r": {"enum": ["hall", "attic"]}}
LIGHT = {"type": "function", "function": {"name": "light", "parameters": _ROOM}}
STOP = {"name": "stop"}
