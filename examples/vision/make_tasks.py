"""Draws screenshots of web forms, and writes two questions about each. Only the picture holds their answers."""

import json
from collections import Counter
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFont

HERE = Path(__file__).parent
SCREENSHOTS = {"train": 160, "held_out": 50}
FIELDS = {
    "Email": ["ana@post.example", "kim@work.example"],
    "Phone": ["555 0142", "555 0178"],
    "Password": ["********", "***********"],
    "Username": ["river_77", "mkowalski"],
    "Company": ["Acme Ltd", "Northwind"],
    "Street": ["12 Mill Lane", "408 Oak Avenue"],
    "City": ["Lisbon", "Osaka"],
    "Country": ["Canada", "Kenya"],
    "Postcode": ["90210", "4051"],
    "Birthday": ["1990-04-12", "1985-11-30"],
    "Website": ["shop.example", "blog.example"],
    "Coupon": ["SPRING10", "WELCOME"],
    "Quantity": ["3", "12"],
    "Amount": ["49.90", "1200"],
    "Language": ["English", "Spanish"],
    "Department": ["Sales", "Support"],
}
TITLES = ["Sign up", "Checkout", "Your profile", "New customer", "Place an order", "Edit details"]
STATES = {
    "Which field is marked in red, as having an error?": ["#d32f2f", "#e53935", "#b3261e"],
    "Which field is marked in blue, as having the focus?": ["#1565c0", "#1e88e5", "#2962ff"],
}


def draw_form(labels: list[str], colours: dict[str, str], random: Random) -> Image.Image:
    """A marked field has its label and its outline in colour, as in Material Design."""
    page = Image.new("RGB", (512, 512), random.choice(["#ffffff", "#f5f5f5", "#faf7f0"]))
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(random.randint(20, 23))
    draw.rectangle((0, 0, 512, 48), random.choice(["#263238", "#37474f", "#212121"]))
    draw.text((20, 12), random.choice(TITLES), "white", font)
    left, top, width, step = (
        random.randint(20, 90),
        random.randint(58, 76),
        random.randint(300, 400),
        random.randint(74, 84),
    )
    for place, label in enumerate(labels):
        y, colour = top + place * step, colours.get(label)
        draw.text((left, y), label, colour or "#212121", font)
        draw.rounded_rectangle(
            (left, y + 30, left + width, y + 64), 5, "white", colour or "#9e9e9e", 3 if colour else 1
        )
        draw.text((left + 10, y + 37), random.choice(FIELDS[label]), "#616161", font.font_variant(size=17))
    return page


def main() -> None:
    (HERE / "screenshots").mkdir(exist_ok=True)
    for name, count in SCREENSHOTS.items():
        random, tasks = Random(name), []
        for number in range(count):
            labels, file = random.sample(list(FIELDS), 5), f"screenshots/{name}-{number}.png"
            answers = dict(zip(STATES, random.sample(labels, len(STATES)), strict=True))
            colours = {label: random.choice(STATES[question]) for question, label in answers.items()}
            draw_form(labels, colours, random).save(HERE / file)
            tasks += [
                {"screenshot": file, "question": question, "answer": label, "labels": labels}
                for question, label in answers.items()
            ]
        (HERE / f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
        answer, times = Counter(task["answer"] for task in tasks).most_common(1)[0]
        print(f"{name}.jsonl: {len(tasks)} questions. Always answering {answer} would score {times / len(tasks):.2f}.")


if __name__ == "__main__":
    main()
