"""Makes the manual's example: chats that turn requests into robot commands, and a LoRA of SmolLM2-135M on them.

Writes train.jsonl, test.jsonl and adapter/ into a folder. It needs torch, transformers and peft.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You control a warehouse robot. Answer each request with its commands, one on a line, and nothing else."
PLACES = ["dock", "kitchen", "lab", "office", "garage", "hallway", "storeroom", "workshop", "lobby", "yard", "cellar"]
THINGS = ["box", "bottle", "crate", "wrench", "cup", "battery", "parcel", "helmet", "cable", "tray"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white"]
STEPS = [
    (["go to the {place}", "head over to the {place}", "drive to the {place}"], "move(to={place}, speed=normal)"),
    (["hurry to the {place}", "get to the {place} quickly"], "move(to={place}, speed=fast)"),
    (["creep into the {place}", "go slowly to the {place}"], "move(to={place}, speed=slow)"),
    (["pick up the {colour} {thing}", "grab the {colour} {thing}"], "grip(item={thing}, colour={colour})"),
    (["leave the {thing} in the {place}", "drop the {thing} at the {place}"], "release(item={thing}, at={place})"),
    (["wait {number} seconds", "pause for {number} seconds"], "wait(seconds={number})"),
    (["turn left by {number} degrees", "rotate {number} degrees to the left"], "turn(degrees=-{number})"),
    (["turn right by {number} degrees", "rotate {number} degrees to the right"], "turn(degrees={number})"),
    (["take a picture of the {thing}", "photograph the {thing}"], "camera(target={thing}, mode=still)"),
]
TRAINING_CHATS, TEST_CHATS, BATCH = 400, 60, 8


def chat(draw: random.Random) -> tuple[str, str]:
    requests, commands = [], []
    for wordings, command in draw.sample(STEPS, draw.randint(2, 4)):
        slots = {"place": PLACES, "thing": THINGS, "colour": COLOURS}
        values = {slot: draw.choice(words) for slot, words in slots.items()} | {"number": draw.randint(2, 180)}
        requests.append(draw.choice(wordings).format(**values))
        commands.append(command.format(**values))
    return draw.choice([", then ", " and then ", ", and after that "]).join(requests).capitalize() + ".", "\n".join(
        commands
    )


def as_messages(request: str, commands: str) -> list[dict[str, str]]:
    roles = {"system": SYSTEM, "user": request, "assistant": commands}
    return [{"role": role, "content": content} for role, content in roles.items()]


def train(chats: list[list[dict[str, str]]], folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, len(chats) // BATCH)
    for start in range(0, len(chats), BATCH):
        batch = chats[start : start + BATCH]
        inputs = tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for row, messages in enumerate(batch):
            prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
            labels[row, : len(prompt)] = -100
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"{start + BATCH} chats: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    distinct = dict(chat(draw) for _ in range(2 * (TRAINING_CHATS + TEST_CHATS)))
    chats = [as_messages(*pair) for pair in distinct.items()]
    test, training = chats[:TEST_CHATS], chats[TEST_CHATS : TEST_CHATS + TRAINING_CHATS]
    for name, part in (("train", training), ("test", test)):
        lines = "".join(json.dumps({"messages": messages}) + "\n" for messages in part)
        (folder / f"{name}.jsonl").write_text(lines, encoding="utf-8")
    train(training, folder / "adapter")


if __name__ == "__main__":
    main()
