"""Turns sentences into JSON of one schema, in a batch. Usage: python examples/extract.py [MODEL]"""

import json
import sys

import edgekit

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
NOTES = ["Our cat Pepper has just turned 7.", "Biscuit, a terrier of 12, still chases every ball."]

with edgekit.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    prompts = [f"Give the pet's name and age as JSON. {note}" for note in NOTES]
    for result in model.generate_batch(prompts, json_schema=SCHEMA):
        print(json.loads(result.text))
