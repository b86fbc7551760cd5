"""Writes examples/data/: requests to a home assistant, each answered with the JSON that carries it out.

The phrasings and word lists are model-written, and a seeded generator combines them. No request is in both files.
examples/intents/ has the same requests, each with only its action.
"""

import csv
import json
import random
from pathlib import Path

ROOMS = ["kitchen", "bedroom", "hallway", "garage", "study", "attic", "bathroom", "living room", "porch", "basement"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
GROCERIES = ["lemons", "eggs", "onions", "bagels", "candles", "batteries", "apples", "sponges", "carrots", "limes"]
CHORES = ["water the ferns", "pay the rent", "call the dentist", "return the books", "defrost the freezer"]
MUSIC = ["jazz", "blues", "folk", "techno", "opera", "reggae", "piano music", "soul"]

# action: (the values that each field takes, ways to ask)
ACTIONS: dict[str, tuple[dict[str, list], list[str]]] = {
    "lights": (
        {"room": ROOMS, "state": ["on", "off"]},
        [
            "Turn {state} the {room} lights.",
            "Could you switch the lights {state} in the {room}?",
            "{room} lights {state}",
        ],
    ),
    "heating": (
        {"room": ROOMS, "degrees": list(range(16, 25))},
        [
            "Make it {degrees} degrees in the {room}.",
            "I'd like the {room} at {degrees}.",
            "Heat the {room} to {degrees}",
        ],
    ),
    "timer": (
        {"minutes": list(range(2, 60))},
        [
            "Set a timer for {minutes} minutes.",
            "Tell me when {minutes} minutes are up.",
            "Count down {minutes} minutes",
        ],
    ),
    "shopping": (
        {"item": GROCERIES, "count": list(range(2, 13))},
        ["Put {count} {item} on the list.", "We need {count} more {item}.", "We're out of {item}, get {count}"],
    ),
    "reminder": (
        {"task": CHORES, "day": DAYS},
        ["Remind me to {task} on {day}.", "On {day} I have to {task}.", "Don't let me forget to {task} this {day}"],
    ),
    "music": (
        {"genre": MUSIC, "room": ROOMS},
        [
            "Play some {genre} in the {room}.",
            "I want {genre} on the {room} speaker.",
            "Put on {genre}, I'm in the {room}",
        ],
    ),
}


def conversations(count: int) -> list[dict]:
    chance = random.Random(0)
    replies: dict[str, str] = {}
    while len(replies) < count:
        action = chance.choice(list(ACTIONS))
        choices, phrasings = ACTIONS[action]
        fields = {name: chance.choice(values) for name, values in choices.items()}
        replies[chance.choice(phrasings).format(**fields)] = json.dumps({"action": action, **fields})
    return [
        {"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]}
        for request, reply in replies.items()
    ]


if __name__ == "__main__":
    rows = conversations(264)
    for name, part in {"train": rows[:240], "validation": rows[240:]}.items():
        path = Path(__file__).parent / "data" / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in part), encoding="utf-8")
        (Path(__file__).parent / "intents").mkdir(exist_ok=True)
        with (Path(__file__).parent / "intents" / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            pairs = (
                (asked["content"], json.loads(reply["content"])["action"])
                for asked, reply in (row["messages"] for row in part)
            )
            csv.writer(file, lineterminator="\n").writerows([("text", "label"), *pairs])
