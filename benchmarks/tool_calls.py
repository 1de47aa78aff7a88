"""How many ordinary requests a model answers with the right call, when it is free to call or not."""

import argparse
from typing import Any

import edgekit
from edgekit.runtimes.sampling.params import GREEDY


def tool(name: str, about: str, optional: str = "", **properties: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": [key for key in properties if key != optional]}
    return {"name": name, "description": about, "parameters": schema}


def text(about: str) -> dict[str, str]:
    return {"type": "string", "description": about}


UNIT = {"type": "string", "enum": ["celsius", "fahrenheit"]}
TOOLS = [
    tool("get_weather", "Get the current weather in a city", "unit", city=text("The city"), unit=UNIT),
    tool("set_light", "Turn the light in a room on or off", room=text("The room"), on={"type": "boolean"}),
    tool("set_timer", "Start a timer", minutes={"type": "integer"}),
    tool("send_message", "Send a text message", to=text("Who gets it"), text=text("The message")),
]
REQUESTS: list[tuple[str, str, dict[str, object]]] = [
    ("What is the weather in Oslo?", "get_weather", {"city": "Oslo"}),
    ("Turn off the kitchen light.", "set_light", {"room": "kitchen", "on": False}),
    ("Set a timer for 12 minutes.", "set_timer", {"minutes": 12}),
    ("Send Anna a message saying that I am late.", "send_message", {"to": "Anna"}),
    ("Switch on the light in the bedroom.", "set_light", {"room": "bedroom", "on": True}),
    ("How warm is it in Boston, in fahrenheit?", "get_weather", {"city": "Boston", "unit": "fahrenheit"}),
    ("Is it raining in Tokyo?", "get_weather", {"city": "Tokyo"}),
    ("I need a 5 minute timer.", "set_timer", {"minutes": 5}),
    ("Text Bob: dinner is ready", "send_message", {"to": "Bob"}),
    ("Lights off in the garage, please.", "set_light", {"room": "garage", "on": False}),
    ("Weather in Paris in celsius?", "get_weather", {"city": "Paris", "unit": "celsius"}),
    ("Start a timer of 45 minutes for the cake.", "set_timer", {"minutes": 45}),
]
"""Each with the tool and the arguments that a right call must have."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    options: dict[str, Any] = {"tools": TOOLS, "max_tokens": 100, **GREEDY}
    right = 0
    with edgekit.load(parser.parse_args().bundle) as model:
        for request, name, wanted in REQUESTS:
            result = model.generate(request, **options)
            calls = result.tool_calls
            is_right = len(calls) == 1 and calls[0].name == name and wanted.items() <= calls[0].arguments.items()
            right += is_right
            print("right" if is_right else "WRONG", request, [vars(call) for call in calls] or repr(result.text))
    print(f"{right} of {len(REQUESTS)} are right.")


if __name__ == "__main__":
    main()
