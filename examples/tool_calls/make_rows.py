"""Writes the rows of recipes/tool_calls.yaml from model-written phrasings and word lists.

The held-out requests share no phrasing with the training rows, and no place, name or item.
"""

import json
import random
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
HELD_OUT_PHRASINGS, HELD_OUT_WORDS = 3, 6

# name: (description, the type of each argument, a result, the reply to that, phrasings)
TOOLS: dict[str, tuple[str, dict[str, str], str, str, str]] = {
    "get_weather": (
        "Look up the weather.",
        {"city": "string"},
        '{{"degrees": {number}}}',
        "It is {number} degrees in {city}.",
        """What is the weather in {city}?|Is it raining in {city}?|How warm is it in {city} today?
        Weather for {city}, please.|Do I need a coat in {city}?|Give me the forecast for {city}.
        I am off to {city}. Is it sunny there?|{city}: what is the temperature?|Check if it is cold in {city}.
        Will it snow in {city}?|Tell me how the weather looks in {city}.|Should I take an umbrella to {city}?
        Is {city} hot right now?""",
    ),
    "set_timer": (
        "Start a timer.",
        {"minutes": "integer"},
        '{{"running": true}}',
        "The timer will ring in {minutes} minutes.",
        """Set a timer for {minutes} minutes.|Wake me in {minutes} minutes.|Count down {minutes} minutes.
        {minutes} minutes on the clock, please.|Ring when {minutes} minutes are up.|I need a {minutes} minute timer.
        The bread needs {minutes} minutes. Time it.|Alert me after {minutes} minutes.|Timer, {minutes} minutes.
        Can you time {minutes} minutes for me?|Start a countdown of {minutes} minutes.
        Let me know once {minutes} minutes have passed.|Sound an alarm {minutes} minutes from now.""",
    ),
    "call_contact": (
        "Phone someone.",
        {"name": "string"},
        '{{"ringing": true}}',
        "I am calling {name}.",
        """Call {name}.|Phone {name} for me.|I want to talk to {name}.|Get {name} on the line.|Dial {name}, please.
        Can you ring {name}?|Put me through to {name}.|{name} asked me to call back. Do it now.
        Start a call with {name}.|Try {name} on the phone.|Give {name} a call.|I need to speak with {name}.
        Connect me to {name} by phone.""",
    ),
    "add_to_list": (
        "Add to the shopping list.",
        {"item": "string", "count": "integer"},
        '{{"added": true}}',
        "I have put {count} {item} on the list.",
        """Add {count} {item} to the list.|We need {count} more {item}.|Put {count} {item} on my shopping list.
        Buy {count} {item}.|We are out of {item}. Get {count}.|Note down {count} {item} for the shop.
        Shopping: {item}, {count} of them.|Can you order {count} {item}?|I have to pick up {count} {item}.
        The list should have {count} {item} too.|Write {count} {item} on the grocery list.
        Remember to get {count} {item} at the store.|There are no {item} left, so add {count}.""",
    ),
}
WORDS = {
    "city": """Paris Oslo Lima Cairo Tokyo Denver Madrid Lagos Sydney Dublin Toronto Mumbai Berlin Seoul Rome Austin
        Vienna Hanoi Quito Perth Boston Athens Lisbon Nairobi Chicago Prague Manila Glasgow""",
    "name": """Anna Omar Lucy Ken Maria Tom Priya Ivan Chloe Sam Nora Hugo Mei Jack Elena Ravi Grace Leo Zoe Felix
        Ruth Ali Clara Diego Hannah Victor Yuki Peter""",
    "item": """apples eggs lemons batteries onions candles bananas carrots sponges peppers rolls pears napkins limes
        potatoes bagels towels plums pens peaches tomatoes oranges envelopes mushrooms muffins straws""",
}
SMALL_TALK = {
    "Hello!": "Hello! What can I do for you?",
    "Thank you.": "You are welcome.",
    "Good night.": "Good night!",
    "What can you do?": "I can look up the weather, set timers, make calls and keep your shopping list.",
    "Who are you?": "I am your home assistant.",
    "That is all for now.": "All right.",
}


def described(name: str) -> dict[str, Any]:
    description, types, *_ = TOOLS[name]
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def exchange(name: str, chance: random.Random, is_held_out: bool) -> list[dict[str, Any]]:
    def draw(choices: list[str], held_out: int) -> str:
        return chance.choice(choices[-held_out:] if is_held_out else choices[:-held_out])

    _, types, result, reply, phrasings = TOOLS[name]
    arguments = {
        key: draw(WORDS[key].split(), HELD_OUT_WORDS) if key in WORDS else chance.randint(2, 45) for key in types
    }
    request = draw([line.strip() for line in phrasings.replace("\n", "|").split("|")], HELD_OUT_PHRASINGS)
    values = arguments | {"number": chance.randint(2, 35)}
    messages = [
        {"role": "user", "content": request.format(**values)},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]},
        {"role": "tool", "content": result.format(**values)},
        {"role": "assistant", "content": reply.format(**values)},
    ]
    return messages[:2] if is_held_out or chance.random() < 0.6 else messages


def main() -> None:
    chance, tools = random.Random(0), list(map(described, TOOLS))
    training = [exchange(name, chance, False) for _ in range(36) for name in TOOLS]
    for request, reply in list(SMALL_TALK.items()) * 2:
        training.append([{"role": "user", "content": request}, {"role": "assistant", "content": reply}])
    chance.shuffle(training)
    held_out: dict[str, list[dict[str, Any]]] = {}
    for name in list(TOOLS) * 12:
        while (messages := exchange(name, chance, True))[0]["content"] in held_out:
            pass
        held_out[messages[0]["content"]] = messages
    (HERE / "tools.json").write_text(json.dumps(tools, indent=2) + "\n", encoding="utf-8")
    for file, conversations in (("train.jsonl", training), ("validation.jsonl", list(held_out.values()))):
        lines = (json.dumps({"messages": messages, "tools": tools}) + "\n" for messages in conversations)
        (HERE / file).write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
