"""Two agents on the OpenAI Agents SDK: one writes a search query, and the other answers from the passage found."""

import sys

from agents import Agent, ModelSettings, Runner
from corpus import search

writer = Agent(
    name="query_writer",
    model="gpt-4o-mini",
    instructions="Write a short search query that finds the answer to the question.",
    model_settings=ModelSettings(max_tokens=24),
)
answerer = Agent(
    name="answerer",
    model="gpt-4o-mini",
    instructions="Answer the question from the passage, in as few words as you can.",
    model_settings=ModelSettings(max_tokens=24),
)


QUERIES = ["Where does Tom Hill study?", "Tom Hill study"]
ANSWERS = [
    "Passage: Tom Hill studies history at Yale.\nQuestion: Where does Tom Hill study?",
    "Yale",
    "Passage: Sue Park owns a parrot and drives a truck.\nQuestion: Which pet does Sue Park own?",
    "parrot",
]


def ask(agent, *turns):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return Runner.run_sync(agent, messages).final_output


def answer(question):
    passage = search(ask(writer, *QUERIES, question))
    return ask(answerer, *ANSWERS, f"Passage: {passage}\nQuestion: {question}")


if __name__ == "__main__":
    print(" ".join(answer(sys.argv[1]).split()))
